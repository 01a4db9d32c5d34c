"""Records which gateways have a subscription, so that one gateway can't end it for the others."""

from dataclasses import dataclass, field
from hashlib import sha256

from farro import Agent, Ask, handler
from farro.agent_type import AgentType
from farro.subscriptions import Subscription
from farro_client import Client
from farro_silo import Silo

_TYPE_NAME = "grpc-subscription"


@dataclass
class SubscribedGateways:
    """The silo addresses of the gateways whose workers have a subscription."""

    addresses: set[str] = field(default_factory=set)


@dataclass
class UpdateSubscription(Ask[None]):
    """States whether any worker of the gateway at `address` has `subscription`."""

    subscription: Subscription
    address: str
    is_subscribed: bool


class SubscriptionRecord(Agent[SubscribedGateways]):
    """Keeps one subscription in the cluster until no gateway that hosts its type has it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @handler
    async def update_subscription(self, message: UpdateSubscription) -> None:
        client, subscription = self._client, message.subscription
        topic_type, agent_type = subscription.topic_type, subscription.agent_type
        members, addresses = client.view.members, self.state.addresses
        addresses &= {member.address for member in members} | {message.address}
        if message.is_subscribed:
            addresses.add(message.address)
            await client.subscribe(topic_type, agent_type, prefix=subscription.prefix)
            return
        addresses.discard(message.address)
        if not any(
            member.address in addresses and agent_type in member.types for member in members
        ):
            await client.unsubscribe(topic_type, agent_type, prefix=subscription.prefix)
            await self.delete()


def create_subscription_record_type(client: Client) -> AgentType:
    class BoundSubscriptionRecord(SubscriptionRecord):
        """The gRPC gateways that have one subscription."""

        def __init__(self) -> None:
            super().__init__(client)

    return AgentType(_TYPE_NAME, BoundSubscriptionRecord, idle=60.0)


async def update_subscription(silo: Silo, subscription: Subscription, is_subscribed: bool) -> None:
    """Returns once the cluster's subscriptions reflect the change on the gateway of `silo`."""
    key = sha256(str(subscription).encode()).hexdigest()[:32]
    request = UpdateSubscription(subscription, silo.address, is_subscribed)
    await silo.client.call(f"{_TYPE_NAME}/{key}", request)
