"""A datetime inside a pydantic model keeps its zone and its fold."""

from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import AwareDatetime, BaseModel, RootModel, create_model, field_serializer

from farro import InvalidValue
from farro.codec import Codec

PARIS = ZoneInfo("Europe/Paris")
AMBIGUOUS_TIME = datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1)
AMBIGUOUS_TEXT = "2030-10-27T02:30:00+01:00[Europe/Paris]"


class Meeting(BaseModel, strict=True, frozen=True, extra="forbid"):
    start: AwareDatetime
    note: str = AMBIGUOUS_TEXT
    created: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    previous: Meeting | None = None


class CustomInit(BaseModel):
    start: datetime

    def __init__(self, **fields):
        super().__init__(**fields)


@dataclass
class Slot:
    start: datetime


@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize(
    ("annotation", "wrap", "unwrap"),
    [
        (datetime, lambda time: time, lambda time: time),
        (list[int | datetime | None], lambda time: [1, time], lambda items: items[1]),
        (set[datetime], lambda time: {time}, min),
        (dict[datetime, int], lambda time: {time: 1}, min),
        (RootModel[datetime], RootModel[datetime], lambda model: model.root),
        (Slot, Slot, lambda slot: slot.start),
        (Meeting, lambda time: Meeting(start=time), lambda model: model.start),
        (CustomInit, lambda time: CustomInit(start=time), lambda model: model.start),
    ],
)
def test_datetime_keeps_zone_and_fold(annotation, wrap, unwrap, fold):
    model = create_model("State", default=(annotation, ...))
    body = Codec(model).encode(model(default=wrap(AMBIGUOUS_TIME.replace(fold=fold))))
    decoded = unwrap(Codec(model).decode(body).default)
    assert (decoded.tzinfo, decoded.fold, decoded.hour) == (PARIS, fold, 2)


def test_zone_is_written_as_in_dataclass_and_similar_text_stays_text():
    codec = Codec(Meeting)
    body = codec.encode(Meeting(start=AMBIGUOUS_TIME))
    assert body.startswith(Codec(Slot).encode(Slot(AMBIGUOUS_TIME))[:-1])
    assert codec.decode(body).note == AMBIGUOUS_TEXT


def test_unknown_zone_is_rejected_with_path():
    with pytest.raises(InvalidValue, match=r"Meeting\.start: .*known time zone"):
        Codec(Meeting).decode(b'{"start":"2030-01-01T00:00:00Z[Mars/Olympus]"}')


def test_custom_serializer_that_drops_zone_is_rejected():
    class Lossy(BaseModel):
        start: datetime

        @field_serializer("start")
        def format_start(self, start):
            return start.isoformat()

    with pytest.raises(InvalidValue, match=r"Lossy\.start: the time zone Europe/Paris"):
        Codec(Lossy).encode(Lossy(start=AMBIGUOUS_TIME))
