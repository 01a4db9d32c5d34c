"""A hosted agent for silo processes, which kills its silo in its second model call."""

import os
import signal
from pathlib import Path

from autogen_core import FunctionCall

import farro
from farro_autogen import host
from harness.hosted_teams import Script


def log_call(name):
    """Appends `name` to the file REFUND_LOG. The first "summary" kills the process."""
    path = Path(os.environ["REFUND_LOG"])
    is_first_call = name not in path.read_text().splitlines()
    with path.open("a") as log_file:
        log_file.write(f"{name}\n")
    if is_first_call and name == "summary":
        os.kill(os.getpid(), signal.SIGKILL)


def refund() -> str:
    log_call(f"refund {farro.get_idempotency_key()}")
    return "refunded"


def make_reply(context, checksum):
    if "refunded" in context[-1]:
        log_call("summary")
        return "Done"
    log_call("plan")
    return [FunctionCall("1", "{}", "refund")]


def create_agent(key):
    return Script().create_agent("clerk", make_reply, tools=[refund], reflect_on_tool_use=True)


app = farro.App()
host(app, "support", create_agent)
