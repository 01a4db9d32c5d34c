"""Diffs between JSON documents. The diff of a list has only the items that were added to it."""

import marshal
from operator import is_
from typing import Any

Change = list[Any]
"""``["set", path, value]``, ``["extend", path, items]``, ``["drop", path]`` or
``["splice", path, segments]``. The segments form the new list, in order: each is
``["copy", start, stop]``, which is a slice of the old list, or ``["insert", items]``.
"""

_MISSING = object()


def compute_changes(old: Any, new: Any, path: tuple[str, ...] = ()) -> list[Change]:
    """Returns the changes that turn `old` into `new`, which are the values at `path`."""
    if old is new:
        return []
    if type(old) is type(new) is dict and _can_patch_keys(old, new):
        changes: list[Change] = [["drop", [*path, key]] for key in old if key not in new]
        for key, value in new.items():
            changes += compute_changes(old.get(key, _MISSING), value, (*path, key))
        return changes
    if type(old) is type(new) is list:
        if _is_prefix(old, new):
            return [["extend", [*path], new[len(old) :]]] if len(new) > len(old) else []
        segments = _compute_segments(old, new)
        if any(segment[0] == "copy" for segment in segments):
            return [["splice", [*path], segments]]
        return [["set", [*path], new]]
    return [] if _is_identical(old, new) else [["set", [*path], new]]


def _is_prefix(old: list[Any], new: list[Any]) -> bool:
    """Compares by value only the items that are not the same object in both lists."""
    if len(old) > len(new):
        return False
    return all(map(is_, old, new, strict=False)) or all(
        old_item is new_item or _is_identical(old_item, new_item)
        for old_item, new_item in zip(old, new, strict=False)
    )


def _compute_segments(old: list[Any], new: list[Any]) -> list[list[Any]]:
    """Returns the segments of a splice that copies each dictionary that is in both lists."""
    old_indexes = {id(item): index for index, item in enumerate(old) if type(item) is dict}
    segments: list[list[Any]] = []
    for item in new:
        last_segment: list[Any] = segments[-1] if segments else [None]
        if (index := old_indexes.get(id(item))) is None:
            if last_segment[0] == "insert":
                last_segment[1].append(item)
            else:
                segments.append(["insert", [item]])
        elif last_segment[0] == "copy" and last_segment[2] == index:
            last_segment[2] += 1
        else:
            segments.append(["copy", index, index + 1])
    return segments


def _can_patch_keys(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """A path holds only text, and a patch can add keys only after those that remain."""
    remaining_keys = [key for key in old if key in new]
    return (
        all(type(key) is str for key in (*old, *new))
        and remaining_keys == list(new)[: len(remaining_keys)]
    )


def _is_identical(old: Any, new: Any) -> bool:
    """Unlike `==`, tells 0 from False and from 0.0 at any depth, and finds NaN equal to itself."""
    if type(old) is not type(new):
        return False
    try:
        # The output of version 2 doesn't depend on which objects are shared or interned.
        return marshal.dumps(old, 2) == marshal.dumps(new, 2)
    except ValueError:  # A value isn't of a built-in type.
        return bool(old == new) and repr(old) == repr(new)


def apply_changes(document: Any, changes: list[Change]) -> Any:
    """Mutates `document`, and returns it, or its replacement if a change sets the root.

    The items of a list are never mutated, so they may be shared with other documents.
    """
    root = {"": document}
    for operation, path, *operands in changes:
        parent: Any = root
        path_from_root: list[str] = ["", *path]
        *parent_keys, key = path_from_root
        for parent_key in parent_keys:
            parent = parent[parent_key]
        if operation == "set":
            parent[key] = operands[0]
        elif operation == "extend":
            parent[key] += operands[0]
        elif operation == "splice":
            parent[key] = _join_segments(parent[key], operands[0])
        else:
            del parent[key]
    return root[""]


def _join_segments(old: list[Any], segments: list[list[Any]]) -> list[Any]:
    new: list[Any] = []
    for kind, *operands in segments:
        new += old[slice(*operands)] if kind == "copy" else operands[0]
    return new
