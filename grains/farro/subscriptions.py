"""Subscriptions, and an index whose lookup time is independent of their number."""

from collections.abc import Iterator

import msgspec

from farro.ids import check_agent_type, check_topic_type


class Subscription(msgspec.Struct, frozen=True, order=True):
    """Routes the events of `topic_type` to `agent_type`.

    If `prefix` is true, every topic type that starts with `topic_type` matches.
    """

    topic_type: str
    agent_type: str
    prefix: bool = False

    def __post_init__(self) -> None:
        check_agent_type(self.agent_type)
        if self.topic_type or not self.prefix:
            check_topic_type(self.topic_type)

    def __str__(self) -> str:
        return f"{self.topic_type}{'*' if self.prefix else ''}>{self.agent_type}"


class SubscriptionIndex:
    """A set of subscriptions, indexed by exact topic type and by prefix."""

    def __init__(self) -> None:
        self._exact: dict[str, set[str]] = {}
        self._prefixes: dict[str, set[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._exact or self._prefixes)

    def __iter__(self) -> Iterator[Subscription]:
        for table in (self._exact, self._prefixes):
            for topic_type, agent_types in table.items():
                for agent_type in agent_types:
                    yield Subscription(topic_type, agent_type, table is self._prefixes)

    def add(self, subscription: Subscription) -> None:
        table = self._prefixes if subscription.prefix else self._exact
        table.setdefault(subscription.topic_type, set()).add(subscription.agent_type)

    def discard(self, subscription: Subscription) -> None:
        table = self._prefixes if subscription.prefix else self._exact
        agent_types = table.get(subscription.topic_type, set())
        agent_types.discard(subscription.agent_type)
        if not agent_types:
            table.pop(subscription.topic_type, None)

    def match(self, topic_type: str) -> set[str]:
        """Returns the agent types that subscribe to `topic_type`."""
        agent_types = set(self._exact.get(topic_type, ()))
        if self._prefixes:
            for end in range(len(topic_type) + 1):
                agent_types.update(self._prefixes.get(topic_type[:end], ()))
        return agent_types
