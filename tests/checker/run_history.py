"""Starts runs, follows, answers and cancels them from several clients, and records the outcomes."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from random import Random

from checker import run_invariants
from checker.app import Read, Workflow
from checker.run_invariants import RunObservation, StepStart, StoredEvent
from farro import RunCancelled, RunConflict

_KEY_COUNT = 24
_MAX_UNFINISHED_RUNS = 32
_RUN_TIMEOUT_SECONDS = 200


class RunHistory:
    """The load generator for runs. Their steps append to the file `step_log`."""

    def __init__(self, step_log):
        self._step_log = step_log
        self._runs = []
        self._verified_count = 0
        self.is_stopping = False
        step_log.touch()

    async def generate_load(self, clients, random, runs_per_second):
        async with asyncio.TaskGroup() as tasks:
            unfinished_tasks = set()
            while not self.is_stopping:
                if len(unfinished_tasks) < _MAX_UNFINISHED_RUNS:
                    self._runs.append(run := RunObservation(str(random.randrange(_KEY_COUNT))))
                    task = tasks.create_task(
                        self._observe_run(run, clients, Random(random.random()))
                    )
                    unfinished_tasks.add(task)
                    task.add_done_callback(unfinished_tasks.discard)
                await asyncio.sleep(random.expovariate(runs_per_second))

    async def find_violations(self, client):
        """Checks the runs since the previous call. All their tells must have been delivered."""
        runs = {run.id: run for run in self._runs[self._verified_count :]}
        self._verified_count = len(self._runs)
        for line in self._step_log.read_text().splitlines():
            run_id, name, idempotency_key, started_at = line.split()
            if run := runs.get(run_id):
                run.step_starts.append(StepStart(name, idempotency_key, float(started_at)))

        async def read_values(agent_type, key):
            for entry in await client.call(f"{agent_type}/{key}", Read()):
                run_id, _, value = entry.partition("@")
                if run := runs.get(run_id):
                    run.values.setdefault(agent_type, []).append(value)

        async def read_events(run):
            events = client.get_run(run.id).stream_events()
            run.stored_events = [_convert_event(event) async for event in events]

        keys = {run.key for run in runs.values()}
        await asyncio.gather(
            *(
                read_values(agent_type, key)
                for agent_type in run_invariants.VALUE_TYPES
                for key in keys
            ),
            *(read_events(run) for run in runs.values() if not run.error),
        )
        return [text for run in runs.values() for text in run_invariants.find_violations(run)]

    def count_outcomes(self):
        counts = Counter(run.state for run in self._runs)
        for run in self._runs:
            counts["accepted answers"] += len(run.accepted_answers)
            counts["rejected answers"] += run.rejected_answer_count
            step_names = [start.name for start in run.step_starts]
            counts["repeated steps"] += len(step_names) - len(set(step_names))
        return counts

    async def _observe_run(self, run, clients, random):
        message = Workflow(
            str(self._step_log),
            step_seconds=random.choice((0, 0.02, 0.3)),
            sleep_seconds=random.choice((0, 0.002, 0.3)),
            question_timeout=random.choice((None, None, None, 0.05)),
            should_fail_once=random.random() < 0.1,
        )
        # The cancel follows this event, where 0 is the start of the run.
        cancel_number = random.randrange(8) if random.random() < 0.35 else None
        try:
            async with asyncio.timeout(_RUN_TIMEOUT_SECONDS), asyncio.TaskGroup() as tasks:
                handle = await random.choice(clients).start_run(f"workflow/{run.key}", message)
                run.id, handles = handle.id, [client.get_run(handle.id) for client in clients]
                if cancel_number == 0:
                    tasks.create_task(_cancel_run(run, random.choice(handles), random))
                async for event in handle.stream_events():
                    if not event.number:
                        continue
                    run.followed_events.append(stored_event := _convert_event(event))
                    run.event_times.setdefault(stored_event.label, time.monotonic())
                    if event.number == cancel_number:
                        tasks.create_task(_cancel_run(run, random.choice(handles), random))
                    for index, racer in enumerate(handles if event.kind == "question" else ()):
                        tasks.create_task(_send_answer(run, racer, f"answer-{index}", random))
                with suppress(RunCancelled):
                    run.result = await handle.get_result()
                run.state = (await handle.get_status()).state
        except Exception as error:
            run.error = f"{error!r:.500}"


async def _send_answer(run, handle, answer, random):
    await asyncio.sleep(random.choice((0, 0, 0.05)))
    try:
        await handle.send_input(answer)
    except RunConflict:
        run.rejected_answer_count += 1
    else:
        run.accepted_answers.append(answer)


async def _cancel_run(run, handle, random):
    await asyncio.sleep(random.choice((0, 0.01, 0.1)))
    if await handle.cancel():
        run.cancelled_at = time.monotonic()


def _convert_event(event):
    label = event.source if event.kind == "message" else event.kind
    text = event.value["text"] if event.kind == "event" else event.text
    return StoredEvent(event.number, label, event.name if event.kind == "end" else text)
