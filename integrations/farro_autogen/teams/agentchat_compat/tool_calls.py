"""Makes a step of each tool call of an `AssistantAgent`, and of each `CodeExecutorAgent` execution.

Importing this module patches the classes, and not their instances, because an agent can be nested
in a tool or in another agent. Outside a hosted team, they behave as before.
"""

import asyncio
import contextvars
import inspect
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_core import CancellationToken, FunctionCall
from autogen_core.code_executor import CodeBlock, CodeResult
from autogen_core.models import FunctionExecutionResult
from autogen_core.tools import FunctionTool

from farro_autogen.teams.agentchat_compat.agent_state import get_workbench_tools
from farro_autogen.teams.agentchat_compat.call_context import (
    CallContext,
    current_call_context,
    find_call_context,
)

_original_execute_tool_call: Any = AssistantAgent._execute_tool_call
_original_execute_code_block = CodeExecutorAgent.execute_code_block
_original_run_function = FunctionTool.run


class _RecordingQueue(asyncio.Queue[Any]):
    """Forwards the items that a tool streams to `target`, and keeps all but the tokens."""

    def __init__(self, target: asyncio.Queue[Any]) -> None:
        super().__init__()
        self.items: list[Any] = []
        self._target = target

    def put_nowait(self, item: Any) -> None:
        if not isinstance(item, ModelClientStreamingChunkEvent):
            self.items.append(item)
        self._target.put_nowait(item)


async def _execute_tool_call(*args: Any, **kwargs: Any) -> Any:
    if (context := find_call_context()) is None:
        return await _original_execute_tool_call(*args, **kwargs)
    arguments = _TOOL_CALL_SIGNATURE.bind(*args, **kwargs).arguments
    call: FunctionCall = arguments["tool_call"]
    context.steps.confirm_steps()
    if any(tool.name == call.name for tool in arguments["handoff_tools"]):
        return await _original_execute_tool_call(**arguments)
    try:
        return call, await _run_tool_step(context, call, arguments)
    except Exception as error:
        context.fail_run(error)  # The agent would wait forever for the end of the tool's stream.
        raise


async def _run_tool_step(
    context: CallContext, call: FunctionCall, arguments: dict[str, Any]
) -> FunctionExecutionResult:
    name = context.steps.allocate_name(f"{arguments['agent_name']}:tool {call.name:.100}")
    tools, effects = get_workbench_tools(arguments["workbench"]), context.tool_effects
    runner_tool = next(
        (tool for tool in tools if tool.name == call.name and hasattr(tool, "_task_runner")), None
    )
    state_before = await effects.save_state(runner_tool)
    await asyncio.sleep(0)  # Parallel calls all save the state before any of them changes it.

    async def call_tool() -> dict[str, Any]:
        stream = _RecordingQueue(arguments["stream"])
        tool_context = replace(context, steps=context.steps.create_nested_scope(name))
        with current_call_context.set(tool_context):
            _, result = await _original_execute_tool_call(**arguments | {"stream": stream})
        return {
            "content": result.content,
            "is_error": result.is_error,
            "items": [item.dump() for item in stream.items],
            "changes": await effects.compute_changes(state_before, runner_tool),
        }

    data, is_replayed = await context.steps.run_step(name, call_tool, call.arguments)
    if is_replayed:
        await effects.apply_changes(state_before, runner_tool, data["changes"])
        for item_data in data["items"]:
            arguments["stream"].put_nowait(context.message_factory.create(item_data))
    return FunctionExecutionResult(
        content=data["content"], name=call.name, call_id=call.id, is_error=data["is_error"]
    )


async def _execute_code_block(
    self: CodeExecutorAgent, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
) -> CodeResult:
    if (context := find_call_context()) is None:
        return await _original_execute_code_block(self, code_blocks, cancellation_token)
    context.steps.confirm_steps()
    name = context.steps.allocate_name(f"{self.name}:code")
    results: list[CodeResult] = []

    async def execute_code() -> list[Any]:
        with current_call_context.set(
            replace(context, steps=context.steps.create_nested_scope(name))
        ):
            results.append(
                await _original_execute_code_block(self, code_blocks, cancellation_token)
            )
        return [results[0].exit_code, results[0].output]

    data, is_replayed = await context.steps.run_step(name, execute_code, repr(code_blocks))
    return CodeResult(*data) if is_replayed else results[0]


async def _run_function(
    self: FunctionTool, args: Any, cancellation_token: CancellationToken
) -> Any:
    """Gives a plain function's thread the context variables, which identify the running step."""
    if find_call_context() is not None and not inspect.iscoroutinefunction(self._func):
        self = copy(self)
        self._func = partial(contextvars.copy_context().run, self._func)
    return await _original_run_function(self, args, cancellation_token)


_TOOL_CALL_SIGNATURE = inspect.signature(_original_execute_tool_call)

AssistantAgent._execute_tool_call = staticmethod(_execute_tool_call)  # type: ignore[method-assign]
CodeExecutorAgent.execute_code_block = _execute_code_block  # type: ignore[method-assign]
FunctionTool.run = _run_function  # type: ignore[method-assign]
