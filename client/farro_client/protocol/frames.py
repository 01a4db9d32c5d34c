"""The frames that routers and silos exchange. A WebSocket message is a MessagePack list of frames.

A frame's body is JSON, compressed if it is large. This layer doesn't parse bodies, so a malformed
body fails only its own call, and not the connection.
"""

from collections.abc import Callable
from typing import Annotated

import msgspec

from farro import errors
from farro.codec import compress, decompress
from farro.errors import AgentError, FarroError, InvalidMessage
from farro.limits import MAX_CALL_DEPTH, MAX_KEY_BYTES, MAX_NAME_LENGTH, MAX_VALUE_BYTES, MIB
from farro.stored_message import StoredMessage
from farro_placement import Version, View

PROTOCOL = 2
CONNECTION_PATH = "/v1/link"

# A sender ends a batch at these sizes. Small batches let both ends work in parallel.
BATCH_FRAMES = 64
BATCH_BYTES = MIB
# A receiver rejects a batch that exceeds these sizes.
MAX_BATCH_FRAMES = 1024
MAX_BATCH_BYTES = MAX_VALUE_BYTES + 4 * MIB

# A stream's flow-control window: how much a silo may send before it receives a Credit.
STREAM_WINDOW_CHUNKS = 256
STREAM_WINDOW_BYTES = 4 * MIB

# A request's flags. The three lowest bits hold an EncodingMode and NO_REPLAY.
ENCODING_MODE_MASK = 3
RETRY = 8
"""An earlier attempt of this request may have run."""
STREAM = 16
"""The caller expects chunks."""
DIRECT = 32
"""The target's new owner redirected this request to the silo that still has the activation."""

MAX_HEADER_LENGTH = 2048
_MAX_ERROR_TEXT_LENGTH = 32 * 1024

# No router sends a value outside these bounds, and the decoder checks them at almost no cost.
_StorableInt = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Address = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH + 1 + MAX_KEY_BYTES)]
_HeaderText = Annotated[str, msgspec.Meta(max_length=MAX_HEADER_LENGTH)]
_Headers = Annotated[dict[_HeaderText, _HeaderText], msgspec.Meta(max_length=16)]
_CallChain = Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_CALL_DEPTH)]


class Frame(msgspec.Struct, array_like=True, gc=False):
    """The base class of frames. Fields are encoded by position, so new fields go at the end."""


class Envelope(msgspec.Struct, array_like=True, gc=False):
    """The optional fields of a request. A client's plain call has no envelope."""

    sender: str | None = None
    """The address of the calling agent."""
    call_chain: _CallChain = ()
    """The agents whose turns wait for this call, outermost first."""
    key: str | None = None
    """The hashed idempotency key, which identifies the call across re-executions of its sender."""
    is_key_derived: bool = False
    """Whether Farro derived `key`, for a nested call that has no explicit idempotency key."""
    scope: str | None = None
    """The sender's outermost message, whose completion deletes a derived key's result."""
    expires_at: _StorableInt = 0
    """For a derived key, when the call's result expires, unless its scope is still open."""
    may_be_duplicate: bool = True
    """False if the sender knows that `key` is new."""
    follows_retry: bool = False
    """Whether a call in `call_chain` is a retry, which may have outlived `scope`."""
    expects_readonly: bool = False
    """Whether the sender assumed a readonly handler, and so did not flush its step log."""
    destination: _Address | None = None
    """For a request to the producer grain, the agent or topic to store the message for."""
    is_event: bool = False
    """Whether `destination` is a topic."""
    headers: _Headers | None = None
    """Metadata that accompanies the message, such as its trace context."""


class Request(Frame, tag=0):
    """A call of the agent `target` with the message `name`. `sequence` is unique per router."""

    sequence: _StorableInt
    target: str
    name: str
    body: bytes
    timeout: float
    expires_at: _StorableInt
    """The deadline in the cluster's time. The call's stored result is deleted after it."""
    flags: int = 0
    envelope: Envelope | None = None
    is_only_call: bool = False
    """Whether its router had no other outstanding call to `target`, so none can be retried."""


class Reply(Frame, tag=1):
    """The successful result of the request `sequence`. For a stream, it follows the last chunk."""

    sequence: int
    body: bytes


class CommittedReply(Frame, tag=18):
    """The reply to a nested call whose result is stored, so its sender must store its own."""

    sequence: int
    body: bytes


class NotReadonly(Frame, tag=19):
    """The request did not run, as it has `expects_readonly` and its handler isn't readonly."""

    sequence: int


class ErrorInfo(msgspec.Struct, array_like=True, gc=False):
    """The serializable form of a FarroError. `kind` is the name of its class."""

    kind: str
    text: str
    type: str = ""
    traceback: str = ""
    attributes: bytes = b""
    path: str = ""
    retry_after: float | None = None
    is_retryable: bool = True

    @classmethod
    def from_error(cls, error: FarroError) -> ErrorInfo:
        if isinstance(error, AgentError):
            traceback = sanitize_error_text(error.traceback[-_MAX_ERROR_TEXT_LENGTH:])
            attributes = error.attributes if len(error.attributes) <= MIB else b""
            return cls(
                "AgentError",
                sanitize_error_text(error.text),
                sanitize_error_text(error.type),
                traceback,
                attributes,
                retry_after=error.retry_after,
                is_retryable=error.is_retryable,
            )
        path = sanitize_error_text(error.path) if isinstance(error, InvalidMessage) else ""
        return cls(type(error).__name__, sanitize_error_text(str(error)), path=path)

    def to_error(self) -> FarroError:
        if self.kind == "AgentError":
            return AgentError(
                self.type,
                self.text,
                self.traceback,
                self.attributes,
                retry_after=self.retry_after,
                is_retryable=self.is_retryable,
            )
        if self.kind == "InvalidMessage":
            return InvalidMessage(self.text, path=self.path)
        return _ERROR_CLASSES.get(self.kind, errors.OutcomeUnknown)(self.text)


class ErrorReply(Frame, tag=2):
    """The error that ended the request `sequence`."""

    sequence: int
    error: ErrorInfo


class Redirect(Frame, tag=3):
    """The request `sequence` did not run on this silo, and the router must send it again."""

    sequence: int
    holder: str | None = None
    """The incarnation that still has the target's activation. If None, resend to the owner."""


class Cancel(Frame, tag=4):
    """Cancels the turn of the request `sequence`, whose caller has stopped waiting."""

    sequence: int
    target: str


class Chunk(Frame, tag=5):
    """One item of the stream that the request `sequence` started."""

    sequence: int
    body: bytes


class Credit(Frame, tag=6):
    """Reports the chunks and bytes that a stream's consumer has read since the last Credit."""

    sequence: int
    target: str
    chunk_count: int
    byte_count: int


class Handshake(Frame, tag=7):
    """A silo's first frame on a connection: its incarnation, the store's time and its view."""

    incarnation: str
    clock: float
    view: View


class NewView(Frame, tag=8):
    """Announces the silo's new view. The silo redirects requests until a matching ViewSync."""

    view: View


class ViewSync(Frame, tag=9):
    """Tells a silo that the requests after this frame were routed by the view `version`."""

    version: Version


class ViewSyncAck(Frame, tag=10):
    """Acknowledges a ViewSync: every earlier request has been either admitted or redirected."""

    version: Version


class HandoffStarted(Frame, tag=11):
    """Silo to silo: the sender has applied view `version`, and released all agents but `busy`."""

    version: Version
    busy: dict[str, bool]
    """Maps each agent that the sender no longer owns, but has active, to whether it is pinned."""
    part_index: int = 0
    has_more: bool = False
    """Whether more parts follow. A large `busy` is split, and applies after its last part."""


class HandoffCompleted(Frame, tag=12):
    """Silo to silo: the sender has now released `targets`, which it had reported as busy."""

    targets: list[str]


class InboxNotification(Frame, tag=13):
    """Silo to silo: messages were stored in the inboxes of `targets`."""

    targets: list[str]
    hop_count: int = 0


class Probe(Frame, tag=14):
    """Silo to silo: follows waiting calls. A probe that returns to `initiator` shows a cycle."""

    sequence: int
    """The request that the probe follows, or 0 for whichever turn `target` is running."""
    target: str
    initiator: str
    path: tuple[str, ...]


class Listen(Frame, tag=15):
    """Starts or stops the forwarding of a topic's events to the listener `listener_id`."""

    listener_id: int
    topic: _Address
    """A topic type, or type/source. An empty string stops the forwarding."""
    since: float | None = None
    """If set, the silo also sends the events stored since this time, on the cluster's clock."""


class ListenAck(Frame, tag=16):
    """Confirms that the silo is forwarding events to the listener `listener_id`."""

    listener_id: int


class TopicEvent(Frame, tag=17):
    """A committed event, forwarded to the listener `listener_id`."""

    listener_id: int
    event: StoredMessage


class ClockSync(Frame, tag=20):
    """Repeats the store's time, which the handshake first gave."""

    clock: float


ToSilo = Request | Cancel | Credit | ViewSync | InboxNotification | Probe | Listen
FromSilo = (
    Reply
    | CommittedReply
    | NotReadonly
    | ErrorReply
    | Redirect
    | Chunk
    | Handshake
    | ClockSync
    | NewView
    | ViewSyncAck
    | HandoffStarted
    | HandoffCompleted
    | ListenAck
    | TopicEvent
)

encode_frames = msgspec.msgpack.Encoder().encode
decode_to_silo: Callable[[bytes], list[ToSilo]] = msgspec.msgpack.Decoder(
    Annotated[list[ToSilo], msgspec.Meta(max_length=MAX_BATCH_FRAMES)]
).decode
decode_from_silo = msgspec.msgpack.Decoder(list[FromSilo]).decode
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
"""The exceptions that decoding a malformed batch can raise."""

_ERROR_CLASSES = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, FarroError)
}


def sanitize_error_text(text: str) -> str:
    """Truncates `text`, and escapes the characters that UTF-8 or a database can't store."""
    return (
        text[:_MAX_ERROR_TEXT_LENGTH]
        .encode(errors="backslashreplace")
        .decode()
        .replace("\0", "\\0")
    )


def encode_error(error: FarroError) -> bytes:
    """Encodes an error to be stored as a call's result."""
    return compress(encode_frames(ErrorInfo.from_error(error)))


def decode_error(body: bytes) -> FarroError:
    return msgspec.msgpack.decode(decompress(body), type=ErrorInfo).to_error()
