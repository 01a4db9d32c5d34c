from farro.conversation import Event
from farro.following import EventMerger


def create_token(source, position, attempt="a"):
    return Event("token", "run", 0, source, attempt=attempt, position=position)


def create_message(source, position, number=0, attempt="a"):
    return Event("message", "run", number, source, attempt=attempt, position=position)


def merge_events(*events):
    merger = EventMerger(0)
    return [
        (merged.kind, merged.position) for event in events for merged in merger.merge_event(event)
    ]


def test_overlapping_streams_yield_each_event_once():
    first_stream = (create_token("x", 1), create_message("x", 2), create_message("x", 2, number=1))
    assert merge_events(create_token("x", 1), *first_stream, first_stream[-1]) == [
        ("token", 1),
        ("message", 2),
        ("message", 2),
    ]


def test_concurrent_speakers_cause_no_retraction_for_a_late_reader():
    events = (
        create_token("x", 4),
        create_token("y", 9),
        create_token("x", 5),
        create_token("y", 10),
    )
    assert "retraction" not in [kind for kind, _ in merge_events(*events)]


def test_missed_tokens_and_a_new_attempt_are_each_retracted():
    assert merge_events(create_token("x", 1), create_message("x", 5, number=1)) == [
        ("token", 1),
        ("retraction", 0),
        ("message", 0),
    ]
    assert merge_events(create_token("x", 1), create_token("x", 3))[1] == ("retraction", 0)
    assert merge_events(create_token("x", 1), create_token("x", 1, "b")) == [
        ("token", 1),
        ("retraction", 0),
        ("token", 1),
    ]
