"""Matches topics to the subscriptions of one runtime."""

from collections import Counter
from itertools import count
from typing import Any

import autogen_core
from autogen_core import AgentId, TopicId, TypePrefixSubscription, TypeSubscription

from farro.subscriptions import Subscription

_EXACT_METHODS = (TypeSubscription.is_match, TypeSubscription.map_to_agent)
_PREFIX_METHODS = (TypePrefixSubscription.is_match, TypePrefixSubscription.map_to_agent)


def to_farro_subscription(subscription: autogen_core.Subscription) -> Subscription | None:
    """Converts `subscription`, or returns None if it has custom matching or mapping code."""
    cls: Any = type(subscription)
    methods = (cls.is_match, cls.map_to_agent)
    if isinstance(subscription, TypeSubscription) and methods == _EXACT_METHODS:
        return Subscription(subscription.topic_type, subscription.agent_type)
    if isinstance(subscription, TypePrefixSubscription) and methods == _PREFIX_METHODS:
        return Subscription(subscription.topic_type_prefix, subscription.agent_type, prefix=True)
    return None


class SubscriptionTable:
    """The subscriptions of one runtime.

    Every team adds subscriptions, so they are indexed by topic type: a lookup costs the same with
    a thousand teams as with one. Each has a sequence number, which orders an event's recipients.
    The error messages are those of AutoGen's runtime.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, autogen_core.Subscription] = {}
        self._index: dict[tuple[str, bool], dict[str, int]] = {}
        """Maps (topic type, is prefix) to the sequence number of each subscribed agent type."""
        self._prefix_lengths: Counter[int] = Counter()
        self._custom_sequences: dict[str, int] = {}
        """By id, the sequence numbers of the subscriptions that cannot be indexed."""
        self._sequences = count()

    def add(self, subscription: autogen_core.Subscription) -> None:
        native = to_farro_subscription(subscription)
        if native is None:
            exists = any(
                self._by_id[custom_id] == subscription for custom_id in self._custom_sequences
            )
        else:
            exists = native.agent_type in self._index.get((native.topic_type, native.prefix), ())
        if exists or subscription.id in self._by_id:
            raise ValueError("Subscription already exists")
        self._by_id[subscription.id] = subscription
        if native is None:
            self._custom_sequences[subscription.id] = next(self._sequences)
            return
        agent_types = self._index.setdefault((native.topic_type, native.prefix), {})
        agent_types[native.agent_type] = next(self._sequences)
        if native.prefix:
            self._prefix_lengths[len(native.topic_type)] += 1

    def remove(self, subscription_id: str) -> autogen_core.Subscription:
        if (subscription := self._by_id.pop(subscription_id, None)) is None:
            raise ValueError("Subscription does not exist")
        if (native := to_farro_subscription(subscription)) is None:
            del self._custom_sequences[subscription_id]
            return subscription
        key = (native.topic_type, native.prefix)
        del self._index[key][native.agent_type]
        if not self._index[key]:
            del self._index[key]
        if native.prefix:
            self._prefix_lengths -= Counter([len(native.topic_type)])
        return subscription

    def find_recipients(self, topic: TopicId) -> list[AgentId]:
        """Returns an agent for each subscription that matches `topic`, oldest first."""
        topic_type = topic.type
        prefix_keys = (
            (topic_type[:length], True)
            for length in self._prefix_lengths
            if length <= len(topic_type)
        )
        recipients = {
            sequence: AgentId(agent_type, topic.source)
            for key in ((topic_type, False), *prefix_keys)
            for agent_type, sequence in self._index.get(key, {}).items()
        }
        for subscription_id, sequence in self._custom_sequences.items():
            if (subscription := self._by_id[subscription_id]).is_match(topic):
                recipients[sequence] = subscription.map_to_agent(topic)
        return [recipients[sequence] for sequence in sorted(recipients)]
