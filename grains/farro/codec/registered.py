"""Converters that an application registers for its own choice of classes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakSet

from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.errors import DefinitionError

_JSON_CLASSES = (str, int, float, bool, type(None), list, dict, object)


class Registration(NamedTuple):
    """The arguments of one call to `register_converter`."""

    cls: type
    stored_type: Any
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_registrations: dict[type, Registration] = {}
_used_classes: WeakSet[type] = WeakSet()


def register_converter[T](
    cls: type[T], stored_type: Any, dump: Callable[[T], Any], load: Callable[[Any], T]
) -> None:
    """Makes Farro send and store each value of `cls` as a value of `stored_type`.

    `dump` converts a value to `stored_type`, and `load` converts it back. Call this function in
    every process that uses `cls`, before any agent or message that refers to `cls` is used.
    """
    if not isinstance(cls, type) or cls in _JSON_CLASSES:
        raise DefinitionError(f"cls must be a class that JSON doesn't already have, not {cls!r}")
    if not (callable(dump) and callable(load)):
        raise DefinitionError(f"dump and load must be functions, not {dump!r} and {load!r}")
    if cls in _registrations:
        raise DefinitionError(f"{cls.__name__} already has a converter; register it only once")
    if cls in _used_classes:
        raise DefinitionError(
            f"{cls.__name__} is already in use without a converter; call register_converter "
            "before defining the agents, or sending the messages, that refer to it"
        )
    _registrations[cls] = Registration(cls, stored_type, dump, load)


def get_registration(cls: object) -> Registration | None:
    return _registrations.get(cls) if isinstance(cls, type) else None


def mark_as_used(classes: Iterable[type]) -> None:
    """Prevents a later registration, which would give one class two JSON forms."""
    _used_classes.update(classes)


class RegisteredConverter(Converter):
    """Applies a registration's functions around `stored`, the converter of its `stored_type`."""

    def __init__(self, registration: Registration, stored: Converter) -> None:
        self.origin: type = registration.cls
        self.label = registration.cls.__name__
        self.json_types = stored.json_types
        self.stored = stored
        self._registration = registration

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if not isinstance(value, self.origin):
            raise self.create_type_error(value)
        stored_value = self._call_function(self._registration.dump, "dump", value)
        try:
            data = self.stored.dump(stored_value, None)
        except ConversionError as error:
            raise ConversionError(
                f"the dump function of {self.label} returned an invalid "
                f"{self.stored.label}{error.path}: {error.reason}"
            ) from None
        # A value that can't be loaded must not be stored. A subclass, such as PosixPath for Path,
        # is accepted only if `load` restores it.
        if (loaded_class := type(self.load(data, None))) is not type(value):
            raise ConversionError(
                f"{type(value).__name__} would be decoded as {loaded_class.__name__}"
            )
        return data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        return self._call_function(self._registration.load, "load", self.stored.load(data, unknown))

    def _call_function(self, function: Callable[[Any], Any], name: str, argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise ConversionError(
                f"the {name} function of {self.label} raised {error!r}"
            ) from error
