"""The base class of converters, with the error and the unknown-field policy that they share."""

import builtins
from typing import Any


def format_type_name(cls: type, other_name: str = "") -> str:
    """Returns the name of `cls`, with its module if a built-in or `other_name` has that name."""
    name = cls.__name__
    is_ambiguous = name in other_name.split(" | ") or hasattr(builtins, name)
    return f"{cls.__module__}.{name}" if is_ambiguous and cls.__module__ != "builtins" else name


class ConversionError(Exception):
    """A value doesn't match its converter's type.

    Each enclosing converter prepends its own segment to `path` as the error propagates.
    """

    def __init__(self, reason: str, path: str = "") -> None:
        self.reason = reason
        self.path = path

    def prepend_path(self, segment: str) -> ConversionError:
        self.path = segment + self.path
        return self


class UnknownFields:
    """The policy for JSON fields that this version of a class lacks: reject or preserve them.

    Preserved fields are tied to the object that was decoded with them, so they move with that
    object when a list is reordered, and are dropped when it is removed. The root object's fields
    are transferred to the object that replaces it.
    """

    __slots__ = ("_fields_by_owner_id", "rejects_unknown", "root")

    def __init__(self, *, rejects_unknown: bool = False) -> None:
        self.rejects_unknown = rejects_unknown
        self.root: object = None
        self._fields_by_owner_id: dict[int, tuple[object, dict[str, Any]]] = {}

    def __len__(self) -> int:
        return len(self._fields_by_owner_id)

    def record_fields(self, owner: object, fields: dict[str, Any]) -> None:
        """Preserves `fields` for `owner`, or raises `ConversionError` if `rejects_unknown`."""
        if self.rejects_unknown:
            raise ConversionError(
                f"{type(owner).__name__} has no such field", f".{next(iter(fields))}"
            )
        self._fields_by_owner_id[id(owner)] = (owner, fields)

    def replace_root(self, root: object) -> None:
        if root is not self.root and type(root) is type(self.root):
            if entry := self._fields_by_owner_id.pop(id(self.root), None):
                self._fields_by_owner_id[id(root)] = (root, entry[1])
            self.root = root

    def list_names(self) -> list[str]:
        return sorted({name for _, fields in self._fields_by_owner_id.values() for name in fields})

    def get_fields(self, owner: object) -> dict[str, Any]:
        entry = self._fields_by_owner_id.get(id(owner))
        return entry[1] if entry else {}


class Converter:
    """Converts values of one declared type to plain JSON data (`dump`) and back (`load`)."""

    label: str
    """The type's name in error messages, and its tag in a union."""

    origin: type[Any] | None = None
    """The class of the values."""

    json_types: tuple[type, ...] = ()
    """The types of the JSON data that `dump` usually returns."""

    passthrough_type: type | None = None
    """Values of exactly this class need no conversion, so containers can skip the call."""

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        raise NotImplementedError

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        raise NotImplementedError

    def create_type_error(self, value: object) -> ConversionError:
        actual = "None" if value is None else format_type_name(type(value), self.label)
        reason = f"expected {self.label}, got {actual}"
        if self.origin and isinstance(value, self.origin) and type(value) is not self.origin:
            reason += f", which would be decoded as {self.label}; convert it, or declare a union"
        return ConversionError(reason)
