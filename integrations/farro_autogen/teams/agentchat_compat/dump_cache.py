"""Serializes a list of messages repeatedly, but each message only when it is new or has changed.

A message has changed if any attribute, key or item in it, at any depth, is no longer equal to its
value at the last serialization. The check compares shallow copies of the message's containers. It
runs in C, and stops at each value that is the same object, so it never reads a message's text.
A message's own attributes are compared only after an assignment (see `assignment_tracking`).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import is_
from pathlib import PurePath
from typing import Any, Self
from uuid import UUID

from autogen_core import Image
from pydantic import BaseModel

from farro_autogen.teams.agentchat_compat.assignment_tracking import (
    get_last_assignment_number,
    is_tracked,
)

DumpItems = Callable[[list[Any]], list[Any]]
"""Returns the serialized form of each item, which must share no mutable object with the item."""

_CACHE_ATTRIBUTE = "_farro_dump_cache"
_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_IMMUTABLE_CLASSES = (Enum, date, time, timedelta, Decimal, UUID, PurePath)


def dump_list(owner: object, items: Iterable[Any], dump_items: DumpItems) -> list[Any]:
    """Returns `dump_items(items)`, where `items` is the one list of messages that `owner` holds.

    The serialized items are shared with earlier results, so the caller must not mutate them.
    """
    if (cache := vars(owner).get(_CACHE_ATTRIBUTE)) is None:
        cache = vars(owner)[_CACHE_ATTRIBUTE] = _DumpCache()
    return cache.dump(items if type(items) is list else list(items), dump_items)


class _ContainerCopies:
    """Mutable containers, and a shallow copy of each."""

    __slots__ = ("_containers", "_copies")

    def __init__(self, containers: Sequence[Any] = ()) -> None:
        self._containers = list(containers)
        self._copies = [container.copy() for container in containers]

    def extend(self, other: Self) -> None:
        self._containers += other._containers
        self._copies += other._copies

    def is_unmodified(self) -> bool:
        try:
            return self._containers == self._copies
        except Exception:  # A new value's `__eq__` may raise, or return an array.
            return False

    def has_same_values(self) -> bool:
        """For dictionaries that are not compared on each save, where equality is not enough.

        An equal replacement for a value could be mutated later, and it has no copy.
        """
        values = chain.from_iterable(map(dict.values, self._containers))
        old_values = chain.from_iterable(map(dict.values, self._copies))
        return self.is_unmodified() and all(map(is_, values, old_values, strict=True))


@dataclass(slots=True)
class _Entry:
    """The serialized form of one item, and what the item contained then."""

    data: Any
    tracked: _ContainerCopies
    """The attribute dictionaries of the objects that `assignment_tracking` covers."""
    untracked: _ContainerCopies
    is_reusable: bool
    """False if the item holds an object whose mutation can't be detected."""


class _DumpCache:
    """The items of a list as they were when it was last serialized."""

    def __init__(self) -> None:
        self._assignment_number = get_last_assignment_number()
        self._clear()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A deep copy of the owner has other containers, so its cache must be empty."""
        return type(self), ()

    def dump(self, items: list[Any], dump_items: DumpItems) -> list[Any]:
        assignment_number = get_last_assignment_number()
        is_unmodified = (
            self._is_reusable
            and self._untracked.is_unmodified()
            and (assignment_number == self._assignment_number or self._tracked.has_same_values())
        )
        has_same_prefix = len(items) >= len(self._items) and all(
            map(is_, items, self._items, strict=False)
        )
        if is_unmodified and has_same_prefix:
            added_items = items[len(self._items) :]
            entries = list(map(_create_entry, added_items, dump_items(added_items), strict=True))
        else:
            added_items = list(items)
            entries = self._reuse_entries(added_items, dump_items, is_unmodified)
            self._clear()
        self._append_entries(added_items, entries)
        self._assignment_number = assignment_number
        return self._dumps.copy()

    def _reuse_entries(
        self, items: list[Any], dump_items: DumpItems, is_unmodified: bool
    ) -> list[_Entry]:
        """Returns an entry for each of `items`, which is a new one only if the item has changed."""
        old_entries = dict(zip(map(id, self._items), self._entries, strict=True))
        entries = []
        for item in items:
            entry = old_entries.get(id(item))
            if entry is None or not (is_unmodified or _is_current(entry)):
                entry = _create_entry(item, *dump_items([item]))
            entries.append(entry)
        return entries

    def _clear(self) -> None:
        self._items: list[Any] = []
        self._entries: list[_Entry] = []
        # The following attributes aggregate `_entries`, so that no Python loop has to read those.
        self._dumps: list[Any] = []
        self._tracked, self._untracked = _ContainerCopies(), _ContainerCopies()
        self._is_reusable = True

    def _append_entries(self, items: list[Any], entries: list[_Entry]) -> None:
        self._items += items
        self._entries += entries
        for entry in entries:
            self._dumps.append(entry.data)
            self._tracked.extend(entry.tracked)
            self._untracked.extend(entry.untracked)
            self._is_reusable &= entry.is_reusable


def _is_current(entry: _Entry) -> bool:
    return entry.is_reusable and entry.tracked.has_same_values() and entry.untracked.is_unmodified()


def _create_entry(item: Any, data: Any) -> _Entry:
    """Finds and copies the mutable containers in `item`, whose serialized form is `data`."""
    tracked: list[Any] = []
    untracked: list[Any] = []
    is_reusable = True
    pending_values, visited_ids = [item], set()
    while pending_values:
        value = pending_values.pop()
        value_type = type(value)
        if value_type in _SCALAR_TYPES or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if value_type in (dict, list, set):
            untracked.append(value)
            pending_values += value.values() if value_type is dict else value
        elif value_type in (tuple, frozenset):
            pending_values += value
        elif _has_stable_attribute_dictionary(value):
            (tracked if is_tracked(value) else untracked).append(vars(value))
            pending_values += vars(value).values()
            if isinstance(value, BaseModel):
                pending_values += value.__pydantic_extra__, value.__pydantic_private__
        elif value_type is Image:
            # The pixels are not compared, but the bitmap's identity, size and mode are.
            untracked += vars(value), vars(value.image)
        elif not isinstance(value, _IMMUTABLE_CLASSES):
            is_reusable = False
    return _Entry(data, _ContainerCopies(tracked), _ContainerCopies(untracked), is_reusable)


def _has_stable_attribute_dictionary(value: Any) -> bool:
    """Returns whether every assignment to a field of `value` mutates the same `vars(value)`."""
    if isinstance(value, BaseModel):
        # Pydantic replaces the dictionary when it validates an assignment.
        return not value.model_config.get("validate_assignment")
    return is_dataclass(value) and not any(
        hasattr(value, name) for name in ("__slots__", "__pydantic_validator__")
    )
