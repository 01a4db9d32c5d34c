"""Which of a stream's stored rows a tracker deletes, and which it makes dead letters."""

import pytest

from farro.stored_message import MAX_STREAM_SEQUENCE
from farro_autogen.gateway import unconfirmed


@pytest.fixture
def changed_trackers():
    return []


@pytest.fixture
def tracker(changed_trackers):
    return unconfirmed.UnconfirmedTracker(10, changed_trackers.append)


@pytest.fixture
def take_ranges(changed_trackers):
    """Returns the ranges that a resolver would take, which needs a change to have been reported."""

    def take_ranges():
        ranges = changed_trackers[0].take_ranges() if changed_trackers else []
        changed_trackers.clear()
        return [(entry.first, entry.last, entry.reason) for entry in ranges]

    return take_ranges


def test_rows_older_than_window_are_deleted_and_newer_rows_are_dead_letters(
    tracker, take_ranges, monkeypatch
):
    monkeypatch.setattr(unconfirmed, "monotonic", lambda: now)
    for now in (1, 5, 9):
        tracker.mark_stored(now)
        tracker.expire_rows()
    assert take_ranges() == []
    now = 16
    tracker.close("closed")
    assert take_ranges() == [(1, 5, None), (6, MAX_STREAM_SEQUENCE, "closed")]


@pytest.mark.parametrize("reason", [None, "failed"])
def test_response_that_precedes_commit_is_applied_after_commit(tracker, take_ranges, reason):
    tracker.add_tell(1)
    tracker.resolve_tell(1, reason)
    assert take_ranges() == []
    tracker.mark_stored(1)
    assert take_ranges() == [(1, 1, reason)]


def test_rows_that_commit_after_confirmation_or_close_are_removed(tracker, take_ranges):
    tracker.confirm_through(2)
    tracker.close("closed")
    assert take_ranges() == []
    tracker.mark_stored(1)
    assert take_ranges() == [(1, 2, None), (3, MAX_STREAM_SEQUENCE, "closed")]
    tracker.mark_stored(3)
    assert take_ranges() == [(3, MAX_STREAM_SEQUENCE, "closed")]
