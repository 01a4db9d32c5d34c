"""Makes every message serializable, including those for which AgentChat's `dump` raises.

A team runs without dumping its messages, so they may hold values that pydantic can't write as JSON:
a `MemoryQueryEvent` has the memory's binary items, for example. AgentChat's `save_state` methods
call `dump`, so importing this module patches the base class. A successful `dump` is unchanged.
"""

from collections.abc import Mapping
from typing import Any

from autogen_agentchat.messages import BaseMessage

from farro_autogen.teams.value_escaping import convert_object, escape_value, unescape_value

_original_dump = BaseMessage.dump


def _dump_message(self: BaseMessage) -> Mapping[str, Any]:
    try:
        return _original_dump(self)
    except ValueError:
        # The round trip converts the objects that `escape_value` can't represent, and no others.
        data: dict[str, Any] = unescape_value(escape_value(self.model_dump(), convert_object))
        return data


BaseMessage.dump = _dump_message  # type: ignore[method-assign]
