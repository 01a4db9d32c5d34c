"""The converter for unions.

``A | B`` equals ``B | A`` in Python, and the typing caches return whichever was created first. So
neither encoding nor decoding may depend on the members' order. The exception is an untagged object,
which was either stored before its field became a union or supplied externally: it is decoded as the
first matching member.
"""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from farro.codec.containers import TYPE_TAG, VALUE_TAG
from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.scalars import LiteralConverter

SDK_LABEL_SUFFIX = " type"
"""Follows a package's name in the label of a union of that SDK's classes."""

_Match = tuple[Converter, Any]

# Trying each member converts nested values repeatedly, which would take exponential time in a
# recursive type. Each entry keeps a reference to its source, so that the id isn't reused.
_match_cache: ContextVar[dict[tuple[Converter, int], tuple[Any, _Match | None]]] = ContextVar(
    "farro.union_matches"
)


class UnionConverter(Converter):
    """Converts a union. A value is tagged with its member's label only if its JSON is ambiguous."""

    def __init__(self, members: Sequence[Converter]) -> None:
        self.members = {member.label: member for member in members}
        self.label = " | ".join(sorted(self.members))
        if len(self.members) < len(members):
            raise TypeError(f"two members of the union {self.label} share a name; rename one")
        self._members_by_json_type: dict[type, list[Converter]] = {}
        for member in members:
            for json_type in member.json_types:
                self._members_by_json_type.setdefault(json_type, []).append(member)
        self.json_types = (*self._members_by_json_type, dict)
        self.untagged_members: dict[type, list[Converter]] = {}
        for json_type, candidates in self._members_by_json_type.items():
            native = [
                member
                for member in candidates
                if member.origin is json_type or isinstance(member, LiteralConverter)
            ]
            if len(candidates) == 1:
                self.untagged_members[json_type] = candidates
            elif json_type is not dict and (json_type is not list or len(native) == 1):
                self.untagged_members[json_type] = native
                candidates.sort(key=lambda member: member not in native)

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        candidates = [
            member
            for member in self.members.values()
            if member.origin is type(value)
            or (isinstance(member, LiteralConverter) and type(value) in member.json_types)
        ]
        member, data = self._find_first_match(candidates, value, unknown, "dump")
        is_object = type(data) is dict
        if not (is_object and (TYPE_TAG in data or VALUE_TAG in data)):
            if member in self.untagged_members.get(type(data), ()):
                return data
            if is_object:
                return {TYPE_TAG: member.label, **data}
        return {TYPE_TAG: member.label, VALUE_TAG: data}

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not dict or TYPE_TAG not in data:
            return self._find_first_match(
                self._members_by_json_type.get(type(data), []), data, unknown, "load"
            )[1]
        fields = dict(data)
        label = fields.pop(TYPE_TAG)
        data = fields.get(VALUE_TAG, fields)
        if type(label) is str and label in self.members:
            return self.members[label].load(data, unknown)
        # Store format 1 spelled out the classes of an SDK's union in a container's label.
        container, bracket, _ = str(label).partition("[")
        if candidates := [
            member
            for name, member in self.members.items()
            if bracket and name.startswith(container + bracket) and SDK_LABEL_SUFFIX in name
        ]:
            return self._find_first_match(candidates, data, unknown, "load")[1]
        raise ConversionError(f"expected {self.label}, got {label!r:.80}")

    def _find_first_match(
        self,
        candidates: list[Converter],
        source: Any,
        unknown: UnknownFields | None,
        method_name: str,
    ) -> _Match:
        if len(candidates) == 1:
            return candidates[0], getattr(candidates[0], method_name)(source, unknown)
        cache = _match_cache.get(None)
        if cache is None:
            token = _match_cache.set({})
            try:
                return self._find_first_match(candidates, source, unknown, method_name)
            finally:
                _match_cache.reset(token)
        match = None
        if cached := cache.get((self, id(source))):
            match = cached[1]
        else:
            for member in candidates or self.members.values():
                with suppress(ConversionError):
                    match = member, getattr(member, method_name)(source, unknown)
                    break
            if isinstance(source, dict | list | tuple):
                cache[self, id(source)] = source, match
        if match is None:
            raise self.create_type_error(source)
        return match
