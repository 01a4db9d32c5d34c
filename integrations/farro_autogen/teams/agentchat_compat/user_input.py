"""Redirects a `UserProxyAgent`'s requests for input to the conversation that hosts it.

Importing this module patches the class, and not its instances, because a proxy can be nested in a
tool or in another agent. Outside a hosted team, a proxy behaves as before.
"""

import asyncio

from autogen_agentchat.agents import UserProxyAgent
from autogen_core import CancellationToken

from farro_autogen.teams.agentchat_compat.call_context import find_call_context

_original_get_input = UserProxyAgent._get_input


async def _get_input(
    self: UserProxyAgent, prompt: str, cancellation_token: CancellationToken | None
) -> str:
    if (context := find_call_context()) is None:
        return await _original_get_input(self, prompt, cancellation_token)
    answer = asyncio.ensure_future(context.request_input(context.steps, self.name, prompt))
    if cancellation_token is not None:
        cancellation_token.link_future(answer)
    return await answer


UserProxyAgent._get_input = _get_input  # type: ignore[method-assign]
