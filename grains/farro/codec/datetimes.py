"""Converters for values that may have a time zone."""

import datetime
from typing import Any
from zoneinfo import ZoneInfo

from farro.codec.converter import ConversionError, UnknownFields
from farro.codec.scalars import StringEncodedConverter

_MINUTE = datetime.timedelta(minutes=1)


class TimeConverter(StringEncodedConverter):
    """Converts a `datetime.time`, and rejects a UTC offset that its text can't represent."""

    def __init__(self) -> None:
        super().__init__(datetime.time)

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        text = super().dump(value, unknown)
        _check_offset(value)
        return text


class DateTimeConverter(StringEncodedConverter):
    """Converts a `datetime.datetime`.

    A time zone's name is appended after the UTC offset, as in RFC 9557, because the offset alone
    loses the zone's daylight-saving rules.
    """

    def __init__(self) -> None:
        super().__init__(datetime.datetime)

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        text = super().dump(value, unknown)
        _check_offset(value)
        return f"{text}[{zone_name}]" if (zone_name := get_zone_name(value)) else text

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not str or not data.endswith("]"):
            return super().load(data, unknown)
        text, _, zone_name = data[:-1].partition("[")
        parsed = super().load(text, unknown)
        if parsed.tzinfo is None:
            raise ConversionError(f"the time zone name {zone_name!r:.80} must follow a UTC offset")
        try:
            zone = ZoneInfo(zone_name)
            # Converting through UTC would shift a time that falls in a daylight-saving gap.
            for fold in (0, 1):
                zoned = parsed.replace(tzinfo=zone, fold=fold)
                if zoned.utcoffset() == parsed.utcoffset():
                    return zoned
            return parsed.astimezone(zone)
        except KeyError, ValueError, OSError, OverflowError:
            raise ConversionError(
                f"the time zone {zone_name!r:.80} is not in the time zone database"
            ) from None


def get_zone_name(value: object) -> str | None:
    """Returns the key of the `ZoneInfo` of `value`, or None if it is not such a datetime."""
    if isinstance(value, datetime.datetime) and isinstance(value.tzinfo, ZoneInfo):
        return value.tzinfo.key
    return None


def _check_offset(value: datetime.datetime | datetime.time) -> None:
    if value.tzinfo is not None:
        offset = value.utcoffset()
        if offset is None or offset % _MINUTE:
            raise ConversionError(
                f"the time zone's UTC offset must be a whole number of minutes, not {offset}"
            )
