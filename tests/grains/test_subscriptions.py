import gc
import sys

from hypothesis import given
from hypothesis import strategies as st

from farro import Subscription
from farro.subscriptions import SubscriptionIndex

topics = st.text("ab", min_size=1, max_size=3)
types = st.sampled_from("xy")
subscriptions = st.builds(Subscription, topics, types, st.booleans()) | st.builds(
    Subscription, st.just(""), types, st.just(True)
)


@given(st.lists(st.tuples(subscriptions, st.booleans())), topics)
def test_the_index_matches_what_each_subscription_would(changes, topic):
    index, expected = SubscriptionIndex(), set()
    for subscription, is_added in changes:
        for collection in (index, expected):
            (collection.add if is_added else collection.discard)(subscription)
    assert sorted(index) == sorted(expected) and bool(index) == bool(expected)
    assert index.match(topic) == {
        subscription.agent_type
        for subscription in expected
        if subscription.topic_type
        == (topic[: len(subscription.topic_type)] if subscription.prefix else topic)
    }


def count_match_steps(subscription_count):
    index = SubscriptionIndex()
    index.add(Subscription("news.", "reader", prefix=True))
    for type_index in range(subscription_count):
        index.add(
            Subscription(f"news.{type_index}", f"type{type_index}", prefix=type_index % 2 == 0)
        )
    steps = []

    def record_step(frame, event, argument):
        steps.append(event)
        return record_step

    gc.collect()  # or a finalizer might run, and be counted
    previous = sys.gettrace()
    sys.settrace(record_step)
    try:
        matched = index.match("news.sport")
    finally:
        sys.settrace(previous)
    assert matched == {"reader"}
    return len(steps)


def test_matching_takes_no_more_steps_with_ten_thousand_subscriptions():
    assert count_match_steps(10_000) == count_match_steps(2)
