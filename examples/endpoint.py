"""The examples' model endpoint: the one that the environment configures, or a scripted one."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from scripted_model import Script, ScriptedModel

IS_ENDPOINT_CONFIGURED = bool(os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_KEY"))
MODEL = os.environ.get("OPENAI_MODEL") or ("gpt-4o-mini" if IS_ENDPOINT_CONFIGURED else "scripted")


@asynccontextmanager
async def open_endpoint(script: Script, stall_at: int | None = None) -> AsyncIterator[None]:
    """Sets the environment variables for an OpenAI client, and serves `script` if none are set."""
    if IS_ENDPOINT_CONFIGURED:
        # The client requires a key, even for a local server that ignores it.
        os.environ.setdefault("OPENAI_API_KEY", "unused")
        yield
        return
    print("No OPENAI_BASE_URL or OPENAI_API_KEY is set, so the model is a local, scripted one.")
    async with ScriptedModel(script, stall_at) as server:
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="unused")
        yield
    print(f"The scripted model got {len(server.requests)} requests.")


async def model():
    """Opens an AgentChat model client, as the app's resource named `model`."""
    # This import is slow, and two of the examples don't use AgentChat.
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    # AutoGen knows the capabilities of only a few models by name.
    model_info = {
        "family": "unknown",
        "function_calling": True,
        "json_output": False,
        "structured_output": False,
        "vision": False,
    }
    client = OpenAIChatCompletionClient(model=MODEL, model_info=model_info)
    yield client
    await client.close()
