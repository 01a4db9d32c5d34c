from contextlib import suppress

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from farro import AgentError, OutcomeUnknown, Overloaded
from farro_client.protocol import frames
from farro_client.protocol.frames import Envelope, ErrorInfo, Listen, Request, encode_frames
from farro_placement import Member, View

VIEW = View("c", (1, 2), (Member("i", "n", "127.0.0.1:1", {"ledger": None}),))
TO_SILO = [
    Request(1, "ledger/é", "Append", b"{}", 1.5, 7, 4, Envelope("a/b", ("a/b",), "key", True)),
    frames.Cancel(1, "ledger/a"),
    frames.Credit(1, "ledger/a", 2, 3),
    frames.ViewSync((1, 2)),
    frames.InboxNotification(["ledger/a"]),
    frames.Probe(1, "ledger/a", "start", ("a/b",)),
    Listen(1, "sales", 2.5),
]
FROM_SILO = [
    frames.Handshake("i", 1.5, VIEW),
    frames.Reply(1, b"null"),
    frames.ErrorReply(1, ErrorInfo("Overloaded", "busy")),
    frames.HandoffStarted((1, 2), {"ledger/a": True}),
]
DECODERS = (frames.decode_to_silo, frames.decode_from_silo)


def assert_decodes_or_is_malformed(data):
    for decode in DECODERS:
        with suppress(*frames.MALFORMED):
            assert all(isinstance(frame, frames.Frame) for frame in decode(data))


def test_frames_round_trip_and_decode_only_in_their_own_direction():
    assert frames.decode_to_silo(encode_frames(TO_SILO)) == TO_SILO
    assert frames.decode_from_silo(encode_frames(FROM_SILO)) == FROM_SILO
    with pytest.raises(msgspec.ValidationError):
        frames.decode_to_silo(encode_frames(FROM_SILO))


def test_fields_that_a_later_release_appends_are_skipped():
    assert frames.decode_to_silo(encode_frames([[4, 1, "a/b", "new"]])) == [frames.Cancel(1, "a/b")]


@given(st.binary())
@example(b"\xdd\xff\xff\xff\xff")
@example(b"\x91\x92\x0d\xdd\xff\xff\xff\xff")
@example(b"\x91\x94\x04\x01\xa1a" + b"\x91" * 100_000)
@example(b"\x91\x93\x04\x01\xa1\xff")
def test_arbitrary_bytes_decode_or_raise_a_malformed_error(data):
    assert_decodes_or_is_malformed(data)


@given(st.sampled_from([TO_SILO, FROM_SILO]), st.data())
def test_corrupted_batch_decodes_or_raises_a_malformed_error(batch, data):
    encoded = encode_frames(batch)
    for start in range(len(encoded)):
        assert_decodes_or_is_malformed(encoded[:start])
    patch, removed_count = data.draw(st.binary(max_size=6)), data.draw(st.integers(0, 6))
    for start in range(len(encoded)):
        assert_decodes_or_is_malformed(encoded[:start] + patch + encoded[start + removed_count :])


@pytest.mark.parametrize(
    "batch",
    [
        [Request(2**63, "a/b", "M", b"", 1, 1)],
        [Request(-1, "a/b", "M", b"", 1, 1)],
        [Request(1, "a/b", "M", b"", 1, 2**63)],
        [Request(1, "a/b", "M", b"", 1, 1, 0, Envelope(expires_at=2**63))],
        [Request(1, "a/b", "M", b"", 1, 1, 0, Envelope(call_chain=("a/b",) * 129))],
        [Request(1, "a/b", "M", b"", 1, 1, 0, Envelope(destination="a" * 1281))],
        [Listen(1, "a" * 1281)],
        [frames.Cancel(1, "")] * 1025,
    ],
)
def test_values_outside_the_protocols_bounds_are_rejected(batch):
    with pytest.raises(msgspec.ValidationError):
        frames.decode_to_silo(encode_frames(batch))


def test_error_round_trips_with_its_class_and_sanitized_text():
    def round_trip_error(error_info):
        [reply] = frames.decode_from_silo(encode_frames([frames.ErrorReply(1, error_info)]))
        return reply.error.to_error()

    assert type(round_trip_error(ErrorInfo.from_error(Overloaded("busy")))) is Overloaded
    assert type(round_trip_error(ErrorInfo("FromALaterRelease", ""))) is OutcomeUnknown
    assert round_trip_error(ErrorInfo.from_error(AgentError("E", "\ud800\0"))).text == "\\ud800\\0"
