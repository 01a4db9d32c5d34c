"""Converts between AutoGen's protobuf frames and Farro's encoded messages."""

from collections.abc import Mapping

from autogen_core import JSON_DATA_CONTENT_TYPE, PROTOBUF_DATA_CONTENT_TYPE
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.cloudevent_pb2 import CloudEvent

from farro.errors import InvalidMessage
from farro.ids import AgentId, TopicId, check_agent_type, format_agent_address
from farro.messages import Encoded
from farro.subscriptions import Subscription
from farro_autogen.envelope import MESSAGE_ID_HEADER
from farro_autogen.payloads import unwrap_payload, wrap_payload
from farro_autogen.serializers import ENCODED_NONE, PLAIN_VALUE_NAME
from farro_client.tracing import select_trace_headers
from farro_silo.extensions import Headers

# The names of the CloudEvent attributes that AutoGen uses.
_CONTENT_TYPE, _SCHEMA = "datacontenttype", "dataschema"
_SENDER_TYPE, _SENDER_KEY = "agagentsendertype", "agagentsenderkey"
_MESSAGE_KIND = "agmsgkind"

# AutoGen's Python worker names this sender in an event that has none.
_UNKNOWN_SENDER = "unknown/unknown"
_MAX_ERROR_LENGTH = 32_768


def to_address(agent_id: pb.AgentId) -> str:
    if "/" in agent_id.type:
        check_agent_type(agent_id.type)
    return format_agent_address(f"{agent_id.type}/{agent_id.key}")


def to_encoded_message(payload: pb.Payload) -> Encoded:
    if not payload.data_type and not payload.data:
        return ENCODED_NONE
    return Encoded(payload.data_type, wrap_payload(payload.data_content_type, payload.data))


def extract_trace_headers(metadata: Mapping[str, str] | None) -> dict[str, str]:
    return select_trace_headers(metadata) if metadata else {}


def create_request_frame(
    target: AgentId, message: Encoded, sender: str | None, headers: Headers
) -> pb.Message:
    """Creates a request with no `request_id`, which `Worker` assigns when it sends the frame."""
    request = (frame := pb.Message()).request
    request.target.type, request.target.key = target.type, target.key
    if sender is not None:
        request.source.type, _, request.source.key = sender.partition("/")
    if headers:
        request.metadata.update(extract_trace_headers(headers))
    _fill_payload(request.payload, message)
    return frame


def create_response_frame(request_id: str, reply: Encoded) -> pb.Message:
    response = (frame := pb.Message()).response
    response.request_id = request_id
    _fill_payload(response.payload, reply)
    return frame


def create_error_frame(request_id: str, error_text: str) -> pb.Message:
    # A .NET worker throws an exception for a response that has no payload.
    response = pb.RpcResponse(
        request_id=request_id, payload=pb.Payload(), error=error_text[:_MAX_ERROR_LENGTH]
    )
    return pb.Message(response=response)


def get_error_text(response: pb.RpcResponse) -> str:
    """Returns the error that `response` reports, or an empty string if it reports success."""
    # AutoGen's worker sends an empty response for an exception that has no text.
    return response.error or (
        "" if response.HasField("payload") else "the handler failed, and gave no reason"
    )


def has_protobuf_payload(frame: pb.Message) -> bool:
    if frame.HasField("cloudEvent"):
        return frame.cloudEvent.HasField("proto_data")
    payload = frame.request.payload if frame.HasField("request") else frame.response.payload
    return payload.data_content_type == PROTOBUF_DATA_CONTENT_TYPE


def parse_event(event: CloudEvent) -> tuple[str, Encoded, str | None, Headers]:
    """Returns the topic, the message, the sender and the headers of `event`."""
    attributes = {name: value.ce_string for name, value in event.attributes.items()}
    if event.HasField("proto_data"):
        body = wrap_payload(PROTOBUF_DATA_CONTENT_TYPE, event.proto_data.SerializeToString())
    else:
        content_type = attributes.get(_CONTENT_TYPE, JSON_DATA_CONTENT_TYPE)
        body = wrap_payload(content_type, event.binary_data or event.text_data.encode())
    sender = _UNKNOWN_SENDER
    if attributes.get(_SENDER_TYPE) and attributes.get(_SENDER_KEY):
        sender = str(AgentId(attributes[_SENDER_TYPE], attributes[_SENDER_KEY]))
    headers = extract_trace_headers(attributes)
    if event.id:
        headers = {**headers, MESSAGE_ID_HEADER: event.id}
    if attributes.get(_MESSAGE_KIND, "publish") != "publish":
        headers = {**headers, _MESSAGE_KIND: attributes[_MESSAGE_KIND]}
    topic, message = TopicId(event.type, event.source), Encoded(attributes.get(_SCHEMA, ""), body)
    return str(topic), message, None if sender == _UNKNOWN_SENDER else sender, headers


def create_event_frame(
    event_id: str, topic: TopicId, message: Encoded, sender: str | None, headers: Mapping[str, str]
) -> pb.Message:
    """Creates an event. A message id in `headers` takes precedence over `event_id`."""
    content_type, data = unwrap_payload(message.body)
    attributes = {
        _CONTENT_TYPE: content_type,
        _SCHEMA: message.name,
        _MESSAGE_KIND: headers.get(_MESSAGE_KIND, "publish"),
        **extract_trace_headers(headers),
    }
    if sender is not None:
        attributes[_SENDER_TYPE], _, attributes[_SENDER_KEY] = sender.partition("/")
    event = CloudEvent(
        id=headers.get(MESSAGE_ID_HEADER, event_id),
        spec_version="1.0",
        type=topic.type,
        source=topic.source,
    )
    for name, value in attributes.items():
        event.attributes[name].ce_string = value
    if content_type == PROTOBUF_DATA_CONTENT_TYPE:
        event.proto_data.ParseFromString(data)
    else:
        event.binary_data = data
    return pb.Message(cloudEvent=event)


def to_farro_subscription(subscription: pb.Subscription) -> Subscription:
    if subscription.HasField("typeSubscription"):
        exact = subscription.typeSubscription
        return Subscription(exact.topic_type, exact.agent_type)
    if subscription.HasField("typePrefixSubscription"):
        by_prefix = subscription.typePrefixSubscription
        return Subscription(by_prefix.topic_type_prefix, by_prefix.agent_type, prefix=True)
    raise InvalidMessage(
        f"the subscription {subscription.id!r:.255} has neither typeSubscription nor "
        "typePrefixSubscription"
    )


def to_protobuf_subscription(subscription_id: str, subscription: Subscription) -> pb.Subscription:
    topic_type, agent_type = subscription.topic_type, subscription.agent_type
    if subscription.prefix:
        by_prefix = pb.TypePrefixSubscription(topic_type_prefix=topic_type, agent_type=agent_type)
        return pb.Subscription(id=subscription_id, typePrefixSubscription=by_prefix)
    exact = pb.TypeSubscription(topic_type=topic_type, agent_type=agent_type)
    return pb.Subscription(id=subscription_id, typeSubscription=exact)


def _fill_payload(payload: pb.Payload, message: Encoded) -> None:
    """Writes `message` into `payload`. A protobuf constructor would copy each nested message."""
    payload.data_type = message.name or PLAIN_VALUE_NAME
    payload.data_content_type, payload.data = unwrap_payload(message.body)
