"""Adapts a kernel agent to AutoGen's `CodeExecutor` interface."""

import asyncio
import hashlib
import weakref
from collections import Counter
from dataclasses import dataclass

from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult

from farro import AgentId, this_agent
from farro.ids import format_agent_address
from farro.sender import Sender
from farro_autogen.teams.speaker_context import current_speaker_context
from farro_kernel.messages import TIME_LIMIT, Block, Execution, RestartKernel, RunBlocks

# AutoGen's built-in executors return this code after a timeout, as timeout(1) does.
TIMEOUT_EXIT_CODE = 124

# How many times each speaker turn has sent each request. The key is the `id` of the turn's
# `SpeakerContext`, because a replayed turn has an equal context and must count from zero again.
_request_counts: dict[int, Counter[str]] = {}


@dataclass
class KernelResult(CodeResult):
    """A `CodeResult` that also has the full `Execution`, such as its images."""

    execution: Execution


class KernelExecutor(CodeExecutor):
    """Runs code blocks on the kernel agent at `address`. Outside a silo, pass a `Client`."""

    def __init__(
        self, address: AgentId | str, client: Sender = this_agent, *, timeout: float | None = None
    ) -> None:
        self._address = format_agent_address(address)
        self._client = client
        self._timeout = timeout

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> KernelResult:
        message = RunBlocks([Block(block.code, block.language) for block in code_blocks])
        call = asyncio.create_task(self._run_blocks(message))
        cancellation_token.link_future(call)
        execution = await call
        error = execution.error
        exit_code = 0 if error is None else TIMEOUT_EXIT_CODE if error.type == TIME_LIMIT else 1
        return KernelResult(exit_code, execution.text, execution)

    async def start(self) -> None:
        """Does nothing: the kernel starts when it first receives code."""

    async def stop(self) -> None:
        """Does nothing: the kernel runs until its agent is deactivated."""

    async def restart(self) -> None:
        key = self._derive_idempotency_key(RestartKernel())
        await self._client.call(
            self._address, RestartKernel(), timeout=self._timeout, idempotency_key=key
        )

    async def _run_blocks(self, message: RunBlocks) -> Execution:
        key = self._derive_idempotency_key(message)
        return await self._client.call(
            self._address, message, timeout=self._timeout, idempotency_key=key
        )

    def _derive_idempotency_key(self, message: object) -> str | None:
        """Returns a key for `message`, or None outside a hosted team.

        A replayed speaker turn derives the same keys again, but a turn that sends equal messages
        twice derives two different keys.
        """
        if (context := current_speaker_context.get(None)) is None:
            return None
        if id(context) not in _request_counts:
            _request_counts[id(context)] = Counter()
            weakref.finalize(context, _request_counts.pop, id(context))
        request_text = repr((context.conversation_id, context.step_id, self._address, message))
        digest = hashlib.sha256(request_text.encode()).hexdigest()
        _request_counts[id(context)][digest] += 1
        return f"{digest}-{_request_counts[id(context)][digest]}"
