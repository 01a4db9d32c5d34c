"""Kills the README's support agent with SIGKILL at each point of its run."""

import ast
import asyncio
import itertools
import json
import os
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing

import pytest
from payment_server import PaymentServer
from scripted_model import ScriptedModel, ToolCall
from support import Chat, app

from farro import RunCancelled, RunConflict
from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_silo.testing import LocalCluster
from harness.deployment import TESTS_DIRECTORY
from harness.polling import wait_until
from harness.runs import wait_for_request

SILO_COUNT = 3
REPLY = "Your refund is on its way."
WRITES = (
    "start",
    "model-1",
    "question",
    "suspension",
    "answer",
    "input",
    "refund-1",
    "checkpoint",
    "model-2",
    "end",
)
REQUESTS = ("model-1", "refund-1", "model-2")
# harness/crash_points.py defines the phases, except for those in which a server stalls. The point
# before a request is the one after the previous write.
POINTS = [
    *(f"{phase}:{name}" for name in WRITES for phase in ("before-commit", "after-commit")),
    *(f"in-flight:{name}" for name in REQUESTS),
    "unpaid:refund-1",
    "idle:suspension",
    "idle:end",
]
CANCEL_POINTS = [
    f"{phase}:cancel.{state}"
    for phase in ("after-commit", "idle")
    for state in ("waiting", "approved")
]
NO_REPLAY_POINT = "after-commit:refund-1.no-replay"


def compute_reply(last_message):
    if last_message.startswith("Refund order"):
        return ToolCall("Refund", {"order": last_message.split()[-1], "cents": 1250})
    return REPLY if last_message.startswith("Refunded") else "Goodbye."


def claim_point(directory, key, point):
    """Returns whether the agent `key` has to stop at `point`, which it does only once."""
    if not key.startswith(f"{point}.") or (directory / key).exists():
        return False
    (directory / key).touch()
    return True


def get_agent_key(model_request):
    return model_request["messages"][0]["content"].split()[-1]


def get_request_name(model_request):
    return "model-2" if model_request["messages"][-1]["role"] == "tool" else "model-1"


class StallingModel(ScriptedModel):
    """Stalls a stream after its first chunk, if that is its agent's point."""

    def __init__(self, directory):
        super().__init__({"": compute_reply})
        self._directory = directory

    def should_stall(self, request_number):
        request = self.requests[request_number - 1]
        point = f"in-flight:{get_request_name(request)}"
        return claim_point(self._directory, get_agent_key(request), point)


class StallingPayments(PaymentServer):
    """Stalls a request before or after it makes the refund, if that is its agent's point."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self.idempotency_keys = defaultdict(list)

    async def handle_refund(self, request):
        key = (await request.json())["order"]
        self.idempotency_keys[key].append(request.headers["Idempotency-Key"])
        if claim_point(self._directory, key, "unpaid:refund-1"):
            await asyncio.Future()
        response = await super().handle_refund(request)
        if claim_point(self._directory, key, "in-flight:refund-1"):
            await asyncio.Future()
        return response


class Customer:
    """Drives the run of the agent `key`, and records what the client and the servers observe."""

    def __init__(self, client, model, payments, directory, key):
        self._client, self._model, self._payments = client, model, payments
        self._directory, self.key = directory, key
        self._phase, _, self._write_name = key.partition(".")[0].partition(":")
        self.events = []
        self._has_reply = False
        self.silo_killed = asyncio.Event()

    def is_at_point(self):
        if self._phase == "idle" and self._write_name != "suspension":
            if not self._has_reply:
                return False
        elif (self._phase, self._write_name) == ("in-flight", "model-2") and not any(
            event.kind == "token" for event in self.events
        ):
            return False
        return (self._directory / self.key).exists()

    async def observe_run(self):
        address = f"support/{self.key}"
        run = await self._client.start_run(address, Chat(f"Refund order {self.key}"))
        _, resumed_events = await asyncio.gather(
            self._follow_run(run), self._read_with_reconnects(run.id)
        )
        self._has_reply |= self._write_name == "end"
        await self.silo_killed.wait()
        try:
            result = await run.get_result()
        except RunCancelled:
            result = "cancelled"
            with pytest.raises(RunConflict):
                await run.send_input(True)
        # An agent's runs queue, so the first has ended for good once this one has. Its request to
        # the model contains the stored transcript.
        await (await self._client.start_run(address, Chat(f"Thanks for {self.key}"))).get_result()
        *requests, last_request = [
            request for request in self._model.requests if get_agent_key(request) == self.key
        ]
        request_names = list(map(get_request_name, requests))
        request_names += ["refund-1"] * len(self._payments.idempotency_keys[self.key])
        return {
            "result": result,
            "transcript": [
                (
                    message["role"],
                    message.get("content")
                    or json.loads(message["tool_calls"][0]["function"]["arguments"]),
                )
                for message in last_request["messages"][:-1]
            ],
            "requests": sorted(request_names),
            "distinct model requests": len({json.dumps(request) for request in requests}),
            "idempotency keys": len(set(self._payments.idempotency_keys[self.key])),
            "refunds": [
                refund for refund in self._payments.refunds.values() if refund["order"] == self.key
            ],
            "followed events": summarize_events(self.events),
            "resumed events": summarize_events(resumed_events),
            "events after the crash": summarize_events(
                [event async for event in run.stream_events()]
            ),
            "is streamed text a prefix": REPLY.startswith(join_tokens(self.events)),
        }

    async def _follow_run(self, run):
        async for event in run.stream_events():
            self.events.append(event)
            if event.kind != "question":
                continue
            if self._write_name == "suspension":
                await self.silo_killed.wait()
            if ".waiting." not in self.key:
                answers = (run.send_input(True, request_id=event.data) for _ in range(2))
                errors = await asyncio.gather(*answers, return_exceptions=True)
                assert [type(error) for error in errors if error] == [RunConflict], self.key
            if self._write_name == "cancel":
                if ".approved." in self.key:
                    await wait_until((self._directory / f"{self.key}.paused").exists, 60)
                assert await run.cancel()
                self._has_reply = True

    async def _read_with_reconnects(self, run_id):
        """Opens a new stream after each stored event."""
        stored_events = []
        while not stored_events or stored_events[-1].kind not in ("end", "failure"):
            after = stored_events[-1].number if stored_events else 0
            async with aclosing(self._client.get_run(run_id).stream_events(after)) as events:
                while not (event := await anext(events)).number:
                    pass
            stored_events.append(event)
        return stored_events


def summarize_events(events):
    return [
        (event.number, event.kind, event.name or event.text) for event in events if event.number
    ]


def join_tokens(events):
    """Returns the text of the tokens that no retraction has invalidated."""
    text = ""
    for event in events:
        text = "" if event.kind == "retraction" else text + event.text * (event.kind == "token")
    return text


def build_expected_observations(key):
    phase, _, name = key.partition(".")[0].partition(":")
    refund = {"order": key, "cents": 1250}
    events = [("question", "Refund"), *[("answer", "true")] * (".waiting." not in key)]
    if name == "cancel":
        events.append(("end", "cancelled"))
        result, transcript, requests = "cancelled", [], ["model-1"]
    else:
        events += [("message", REPLY), ("end", "completed")]
        result, requests = REPLY, list(REQUESTS)
        transcript = [
            ("user", f"Refund order {key}"),
            ("assistant", refund),
            ("tool", "Refunded 1250 cents."),
            ("assistant", REPLY),
        ]
    is_interrupted = name in REQUESTS and phase != "after-commit"
    refund_count = requests.count("refund-1")
    numbered_events = [(number, *event) for number, event in enumerate(events, 1)]
    return {
        "result": result,
        "transcript": transcript,
        "requests": sorted(requests + [name] * is_interrupted),
        "distinct model requests": len(requests) - refund_count,
        "idempotency keys": refund_count,
        "refunds": [refund] * refund_count,
        "followed events": numbered_events,
        "resumed events": numbered_events,
        "events after the crash": numbered_events,
        "is streamed text a prefix": True,
    }


def choose_key(view, silo, point):
    keys = (f"{point}.{silo.pid}-{index}" for index in itertools.count())
    return next(
        key
        for key in keys
        if view.by_incarnation[view.get_owner(f"support/{key}")].address == silo.address
    )


async def kill_at_points(silo, customers):
    """Returns each customer's observations by key."""
    async with asyncio.TaskGroup() as tasks:
        runs = {customer.key: tasks.create_task(customer.observe_run()) for customer in customers}
        try:
            await wait_until(lambda: all(customer.is_at_point() for customer in customers), 40)
        except TimeoutError:
            events = {item.key: item.events for item in customers if not item.is_at_point()}
            pytest.fail(f"these runs did not reach their points: {events}\n{silo.log}")
        await silo.kill()
        for customer in customers:
            customer.silo_killed.set()
    return {key: run.result() for key, run in runs.items()}


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    return (
        f"sqlite:///{tmp_path}/state.db" if is_sqlite else request.getfixturevalue("postgres_url")
    )


async def test_a_run_killed_at_any_point_has_the_same_transcript_and_one_refund(
    etcd, store_url, examples_directory, tmp_path
):
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(StallingModel(tmp_path))
        payments = await stack.enter_async_context(StallingPayments(tmp_path))
        flags = ("--etcd", etcd, "--cluster", uuid.uuid4().hex, "--store", store_url)
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, (examples_directory, TESTS_DIRECTORY))),
            "CRASH_POINT_DIRECTORY": str(tmp_path),
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "-",
            "PAYMENTS_URL": payments.url,
        }

        async def start_silo():
            silo = await SiloProcess.start("harness.crash_points:app", *flags, env=env)
            stack.push_async_callback(silo.kill)
            return silo

        silos = await asyncio.gather(*(start_silo() for _ in range(SILO_COUNT)))
        client = await stack.enter_async_context(Client([silo.address for silo in silos]))
        await wait_until(
            lambda: sum("support" in member.types for member in client.view.members) == SILO_COUNT
        )
        for silo in silos[:-1]:
            keys = [
                choose_key(client.view, silo, point)
                for point in (*POINTS, *CANCEL_POINTS, NO_REPLAY_POINT)
            ]
            observations = await kill_at_points(
                silo, [Customer(client, model, payments, tmp_path, key) for key in keys]
            )
            *keys, no_replay_key = keys
            for key in keys:
                assert observations[key] == build_expected_observations(key), key
            # The same observations detect an engine that doesn't replay.
            for name in ("requests", "followed events"):
                expected = build_expected_observations(no_replay_key)[name]
                assert len(observations[no_replay_key][name]) > len(expected)
        assert not [silo.log for silo in silos if "Traceback" in silo.log]


@pytest.fixture
async def model(monkeypatch, tmp_path):
    async with StallingModel(tmp_path) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "-")
        yield model


@pytest.fixture
async def payments(model, monkeypatch):
    async with PaymentServer() as payments:
        monkeypatch.setenv("PAYMENTS_URL", payments.url)
        yield payments


async def test_the_readme_shows_this_agent_and_a_client_that_works(
    payments, examples_directory, capsys
):
    readme = (examples_directory.parent / "README.md").read_text()
    blocks = [text.partition("```")[0] for text in readme.split("```python\n")[1:]]
    source = blocks[blocks.index((examples_directory / "support.py").read_text()) + 1]
    code = compile(source, "README.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with LocalCluster(app) as cluster:
        await eval(code, {"client": cluster.client, "Chat": Chat})
    assert f"message {REPLY}" in capsys.readouterr().out.splitlines()
    assert list(payments.refunds.values()) == [{"order": "A-17", "cents": 1250}]


async def test_a_declined_refund_is_not_sent(payments):
    async with LocalCluster(app) as cluster:
        run = await cluster.client.start_run("support/alice", Chat("Refund order A-17"))
        assert (await wait_for_request(run)).prompt == {"order": "A-17", "cents": 1250}
        await run.send_input(False)
        assert await run.get_result() == "Goodbye."
    assert payments.refunds == {}


async def test_a_cancel_during_the_reply_keeps_the_refund_in_the_history(model, payments):
    async with LocalCluster(app) as cluster:
        message = Chat("Refund order in-flight:model-2.0")
        run = await cluster.client.start_run("support/alice", message)
        async for event in run.stream_events():
            if event.kind == "question":
                await run.send_input(True)
            elif event.kind == "token":
                assert await run.cancel()
        await (await cluster.client.start_run("support/alice", Chat("Thanks"))).get_result()
    roles = [message["role"] for message in model.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "user"]
