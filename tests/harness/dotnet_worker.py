"""A gRPC worker that follows the rules of `Microsoft.AutoGen.Core.Grpc`.

- It registers each type and subscription once, under one client id.
- It handles one frame at a time, decodes only Protobuf, and ignores a response's `error`.
- After any exception or error status it reopens its stream. After the status OK it never does.
"""

import asyncio
from uuid import uuid4

import grpc
from autogen_core import PROTOBUF_DATA_CONTENT_TYPE
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub
from google.protobuf.any_pb2 import Any
from google.protobuf.wrappers_pb2 import StringValue

DOTNET_USER_AGENT = "grpc-dotnet/2.67.0"
_TYPE_NAME = StringValue.DESCRIPTOR.full_name


class DotnetWorker:
    """Echoes each request, and records each event. The text "raise" makes a handler raise."""

    def __init__(self, address, user_agent=DOTNET_USER_AGENT):
        self.events = []
        """The text and the sender's type, or None, of each event."""
        self.errors = []
        self.replies = []
        self._user_agent = user_agent
        self._metadata = [("client-id", str(uuid4()))]
        self._channels = []
        self.set_address(address)

    async def __aenter__(self):
        self._stream = self._stub.OpenChannel(metadata=self._metadata)
        self._reader = asyncio.create_task(self._read_frames())
        return self

    async def __aexit__(self, *exc_info):
        self._reader.cancel()
        await asyncio.wait([self._reader])
        for channel in self._channels:
            await channel.close()

    def set_address(self, address):
        """Has later RPCs go to `address`, as a load balancer would."""
        options = [("grpc.primary_user_agent", self._user_agent)]
        self._channels.append(grpc.aio.insecure_channel(address, options))
        self._stub = AgentRpcStub(self._channels[-1])

    async def wait_for_stream(self):
        """Waits until the gateway has accepted the current stream."""
        await self._stream.initial_metadata()

    async def register_type(self, agent_type):
        request = pb.RegisterAgentTypeRequest(type=agent_type)
        await self._stub.RegisterAgent(request, metadata=self._metadata)

    async def add_subscription(self, subscription_id, topic_type, agent_type):
        request = pb.AddSubscriptionRequest()
        request.subscription.id = subscription_id
        request.subscription.typeSubscription.topic_type = topic_type
        request.subscription.typeSubscription.agent_type = agent_type
        await self._stub.AddSubscription(request, metadata=self._metadata)

    async def remove_subscription(self, subscription_id):
        request = pb.RemoveSubscriptionRequest(id=subscription_id)
        await self._stub.RemoveSubscription(request, metadata=self._metadata)

    async def send_request(self, agent_type, text=""):
        request = pb.RpcRequest(request_id=str(uuid4()), target={"type": agent_type, "key": "a"})
        (packed := Any()).Pack(StringValue(value=text))
        request.payload.data_type, request.payload.data = _TYPE_NAME, packed.SerializeToString()
        request.payload.data_content_type = PROTOBUF_DATA_CONTENT_TYPE
        await self._stream.write(pb.Message(request=request))

    async def _read_frames(self):
        # gRPC swallows a cancellation that arrives while a stream is being opened.
        while not asyncio.current_task().cancelling():
            try:
                async for frame in self._stream:
                    await self._handle_frame(frame)
                return
            except (grpc.RpcError, ValueError) as error:
                self.errors.append(error)
                self._stream.cancel()
                self._stream = self._stub.OpenChannel(metadata=self._metadata)

    async def _handle_frame(self, frame):
        if frame.HasField("cloudEvent"):
            event = frame.cloudEvent
            text = _decode_text(event.attributes["dataschema"].ce_string, event.proto_data)
            sender = event.attributes.get("agagentsendertype")
            self.events.append((text, None if sender is None else sender.ce_string))
        elif frame.HasField("request"):
            _decode_payload(payload := frame.request.payload)
            response = pb.RpcResponse(request_id=frame.request.request_id, payload=payload)
            await self._stream.write(pb.Message(response=response))
        else:
            self.replies.append(_decode_payload(frame.response.payload))


def _decode_payload(payload):
    if payload.data_content_type != PROTOBUF_DATA_CONTENT_TYPE:
        raise ValueError(f"the content type {payload.data_content_type!r} is not Protobuf")
    return _decode_text(payload.data_type, Any.FromString(payload.data))


def _decode_text(type_name, packed):
    if not packed.Unpack(value := StringValue()):
        raise ValueError(f"{type_name!r} is not a packed {_TYPE_NAME}")
    if value.value == "raise":
        raise ValueError("the handler raised")
    return value.value
