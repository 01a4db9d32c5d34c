import pytest
from hypothesis import given
from hypothesis import strategies as st

from farro import AgentId, InvalidMessage, TopicId
from farro.ids import format_agent_address, format_topic_address


@given(st.text(min_size=1, max_size=256))
def test_any_key_round_trips_through_an_address(key):
    assert AgentId.parse(format_agent_address(AgentId("a.b-c_1", key))) == AgentId("a.b-c_1", key)
    assert TopicId.parse(format_topic_address(f"a:b=c/{key}")) == TopicId("a:b=c", key)


def test_a_key_is_measured_in_bytes():
    assert format_agent_address("a/" + "é" * 512) == "a/" + "é" * 512
    with pytest.raises(InvalidMessage, match="1,024 bytes"):
        format_agent_address("a/" + "é" * 512 + "x")


@pytest.mark.parametrize(
    "target", ["a", "a/", "/k", "a b/k", "a\n/k", "a:b/k", "a" * 256 + "/k", "a/\ud800", None]
)
def test_a_malformed_address_is_rejected(target):
    with pytest.raises(InvalidMessage):
        format_agent_address(target)


def test_a_topics_source_has_a_default():
    assert format_topic_address("news") == str(TopicId("news")) == "news/default"
