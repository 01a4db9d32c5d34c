"""Names a team's steps, and stores their results in the run's step log.

A step's name is its path and its occurrence since the last checkpoint barrier: `desk/editor#2` is a
speaker's turn, `desk/:model#1` is a manager's model call, and `ann#1/ann:model#1` is a model call
in a turn. Names are part of the stored keys, so their form must not change.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from farro_autogen.teams.value_escaping import escape_value, replace_surrogates, unescape_value
from farro_silo.extensions import HostedRun


class StepResult(NamedTuple):
    """What a step's function returned, in this attempt or, if `is_replayed`, in an earlier one."""

    data: Any
    is_replayed: bool


class StepScope:
    """The steps of a team between two barriers, of a speaker's turn, or of a tool call.

    A step is *unconfirmed* while the code that got its result may still reject it, as a speaker
    rejects a model's malformed output. Replaying such a result would fail each later attempt too.

    Args:
        rejection_counts: By step name, how many results were rejected. Nested scopes share it.
    """

    def __init__(self, run: HostedRun, rejection_counts: Counter[str], prefix: str = "") -> None:
        self.rejection_counts = rejection_counts
        self._run = run
        self._prefix = prefix
        self._step_counts: Counter[str] = Counter()
        self._unconfirmed_steps: dict[str, bool] = {}
        """Whether each unconfirmed step has a result, by its name."""

    def allocate_name(self, path: str) -> str:
        self._step_counts[path] += 1
        return replace_surrogates(f"{self._prefix}{path}#{self._step_counts[path]}")

    def create_nested_scope(self, step_name: str) -> StepScope:
        return StepScope(self._run, self.rejection_counts, f"{step_name}/")

    async def run_step(
        self, name: str, function: Callable[[], Awaitable[Any]], arguments: str = ""
    ) -> StepResult:
        """`function` returns what `escape_value` accepts. A replay needs the same `arguments`."""
        results: list[Any] = []

        async def call_function() -> Any:
            results.append(await function())
            return escape_value(results[0])

        identity = name
        if arguments or self.rejection_counts[name]:
            identity = f"{name} {self.rejection_counts[name]} {replace_surrogates(arguments)}"
        self._run.bind_turn()
        data = await self._run.run_step(name, call_function, identity=identity)
        return StepResult(results[0], False) if results else StepResult(unescape_value(data), True)

    async def run_unconfirmed_step(
        self, path: str, function: Callable[[], Awaitable[Any]]
    ) -> StepResult:
        name = self.allocate_name(path)
        self._unconfirmed_steps[name] = False
        result = await self.run_step(name, function)
        if name in self._unconfirmed_steps:
            self._unconfirmed_steps[name] = True
        return result

    def confirm_steps(self) -> None:
        self._unconfirmed_steps.clear()

    def reject_unconfirmed_steps(self) -> None:
        """Is called after a failure. If no unconfirmed step has failed, a result has caused it."""
        if all(self._unconfirmed_steps.values()):
            self.rejection_counts.update(self._unconfirmed_steps.keys())
        self._unconfirmed_steps.clear()
