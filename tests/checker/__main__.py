"""Runs the checker, prints a report as JSON, and exits with 1 if a guarantee was violated."""

import argparse
import asyncio
import itertools
import json
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from random import Random

from checker import faults, invariants
from checker.app import Read
from checker.history import History
from checker.restarts import RestartCounter
from checker.run_history import RunHistory
from farro import FarroError
from farro_cli.process_tuning import run_tuned
from farro_silo.activations.shared_state import PARTIAL_COMMIT
from harness import network
from harness.deployment import Deployment

_LOG_RECORD_START = re.compile(r"^\d{4}-\d\d-\d\d \S+ ", re.MULTILINE)
# A nested call's error reaches the client too, which checks that a short timeout explains it.
_FAILED_CALL = re.compile(
    r"WARNING farro.turns.* raised (Unavailable|DeadlineExceeded|OutcomeUnknown)"
)
_CLIENT_COUNT = 3
_PROGRESS_TIMEOUT_SECONDS = 150
_FAULTS_PER_VERIFICATION = 45


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/check")
    parser.add_argument("--store", choices=("sqlite", "postgres"), default="postgres")
    parser.add_argument("--faults", type=int, default=15)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=150, help="values per second")
    parser.add_argument(
        "--slow", type=float, default=0.003, help="the fraction of turns that take 4 s"
    )
    parser.add_argument(
        "--run-rate", type=float, help="runs per second; by default 4, or 0 with --without"
    )
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="names from checker/faults.py")
    parser.add_argument(
        "--without", choices=("fence", "results", "step-log"), help="disable a safeguard"
    )
    parser.add_argument("--logs", type=Path, metavar="FILE", help="write the silos' logs to FILE")
    options = parser.parse_args()
    if options.run_rate is None:
        options.run_rate = 0 if options.without else 4
    return options


def _schedule_faults(deployment, options, random):
    """Returns (name, function) pairs, in which every fault occurs once before any repeats."""
    supported = faults.list_supported_faults(deployment)
    kinds = [
        (name, inject) for name, inject in supported.items() if name in (options.only or [name])
    ]
    if not kinds:
        sys.exit(f"--only {options.only} names no supported fault; choose from {list(supported)}")
    rounds = (random.sample(kinds, len(kinds)) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(rounds), options.faults)


async def _inject_faults(deployment, schedule, random, fault_counts, restarts):
    for name, inject in schedule:
        # Often the cluster has not yet recovered from the previous fault.
        await asyncio.sleep(random.uniform(0, 2))
        print(time.strftime("%X"), fault_counts.total() + 1, name, file=sys.stderr)
        is_observed = name in faults.FAULTS_WITHOUT_RESTARTS
        async with (
            asyncio.timeout(_PROGRESS_TIMEOUT_SECONDS),
            restarts.observe_fault(name) if is_observed else nullcontext(),
        ):
            await inject(deployment, random)
        fault_counts[name] += 1


async def _verify_history(client, history, runs):
    """Waits until every stored message is delivered, and returns the invariant violations."""
    try:
        async with asyncio.timeout(_PROGRESS_TIMEOUT_SECONDS):
            while (await client.backlog()).waiting or await history.replay_dead_letters(client):
                await asyncio.sleep(0.2)
            agent_ids = list(
                itertools.product(
                    invariants.LEDGER_TYPES, {attempt.key for attempt in history.attempts}
                )
            )
            values = await asyncio.gather(
                *(client.call("/".join(agent_id), Read()) for agent_id in agent_ids)
            )
            run_violations = await runs.find_violations(client)
            dead_letter_violations = await _find_unexpected_dead_letters(client, history)
    except (TimeoutError, FarroError) as error:
        return [f"the cluster is stuck: {error!r}"]
    ledgers = dict(zip(agent_ids, values, strict=True))
    return [
        *history.violations,
        *invariants.find_violations(history.attempts, ledgers),
        *run_violations,
        *dead_letter_violations,
    ]


async def _find_unexpected_dead_letters(client, history):
    """Purges all dead letters, and returns a violation for each unexpected one.

    A partly committed message is a dead letter by design, and its value is in its ledger.
    """
    unexpected = []
    while page := await client.dead_letters():
        for dead_letter in page:
            if dead_letter.target.startswith("reentrant/") and PARTIAL_COMMIT in dead_letter.reason:
                history.partial_commit_count += 1
            else:
                unexpected.append(f"{dead_letter} is an unexpected dead letter")
        await client.purge_dead_letters(numbers=[dead_letter.number for dead_letter in page])
    return unexpected


def _find_errors(deployment, history):
    for description, count in history.unexpected_errors.items():
        yield f"{count} operations failed before their timeout: {description}"
    for silo in deployment.processes:
        for record in _LOG_RECORD_START.split(silo.log):
            is_expected = "raise PlannedFailure" in record or _FAILED_CALL.match(record)
            if "Traceback" in record and not is_expected:
                yield f"a silo's log has a traceback: {record[:6000]}"


async def _run_checker(options):
    history, started_at = History(options.slow), time.monotonic()
    random, fault_counts, invariant_violations = Random(options.seed), Counter(), []
    env = {"CHECKER_WITHOUT": options.without or ""}
    async with AsyncExitStack() as stack:
        deployment = Deployment("checker.app:app", options.store, env=env, small_disk=True)
        if options.logs:
            stack.callback(_write_logs, deployment, options.logs)
        await stack.enter_async_context(deployment)
        clients = [
            await stack.enter_async_context(deployment.create_client())
            for _ in range(_CLIENT_COUNT)
        ]
        # The deployment's own directory is on the disk that a fault fills.
        runs = RunHistory(Path(stack.enter_context(tempfile.TemporaryDirectory()), "steps.log"))
        restarts = RestartCounter(deployment, clients[0])
        schedule = list(_schedule_faults(deployment, options, random))
        faults_per_verification = 1 if options.without else _FAULTS_PER_VERIFICATION
        while schedule[fault_counts.total() :] and not invariant_violations:
            history.is_stopping = runs.is_stopping = False
            async with asyncio.TaskGroup() as drivers:
                for client_index, client in enumerate(clients):
                    client_random = Random(f"{options.seed} {client_index} {fault_counts.total()}")
                    drivers.create_task(
                        history.generate_load(
                            client_index, client, client_random, options.rate / _CLIENT_COUNT
                        )
                    )
                if options.run_rate:
                    run_random = Random(f"{options.seed} runs {fault_counts.total()}")
                    drivers.create_task(runs.generate_load(clients, run_random, options.run_rate))
                drivers.create_task(history.replay_until_stopped(clients[0]))
                await _inject_faults(
                    deployment,
                    schedule[fault_counts.total() :][:faults_per_verification],
                    random,
                    fault_counts,
                    restarts,
                )
                history.is_stopping = runs.is_stopping = True
            invariant_violations = await _verify_history(clients[0], history, runs)
        violations = [
            *invariant_violations,
            *restarts.violations,
            *_find_errors(deployment, history),
        ]
    return {
        "store": options.store,
        "seed": options.seed,
        "separate hosts": network.is_isolated(),
        "seconds": round(time.monotonic() - started_at),
        "faults": fault_counts,
        "values": Counter(attempt.outcome for attempt in history.attempts),
        "reads": history.read_count,
        "no-op calls": history.no_op_count,
        "dead letters replayed": history.replay_count,
        "partial commits": history.partial_commit_count,
        "runs": runs.count_outcomes(),
        "turns observed for restarts": restarts.turn_count,
        "needless restarts": restarts.restart_count,
        "longest wait": round(max(attempt.duration_seconds for attempt in history.attempts), 1),
        "invariant violations": len(invariant_violations),
        "violations": len(violations),
        "first violations": violations[:20],
    }


def _write_logs(deployment, path):
    path.write_text("".join(f"== {silo.address}\n{silo.log}" for silo in deployment.processes))


if __name__ == "__main__":
    options = _parse_arguments()
    network.isolate()
    report = run_tuned(_run_checker(options))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["violations"]))
