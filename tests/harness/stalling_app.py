"""An app whose handlers stall their process. `STALL_LIMIT` in the environment sets the limit."""

import ctypes
import os
from dataclasses import dataclass

from farro import Agent, App, Ask, handler
from farro_silo.cluster import watchdog

app = App()
watchdog.STALL_LIMIT_SECONDS = float(os.environ.get("STALL_LIMIT", watchdog.STALL_LIMIT_SECONDS))


@dataclass
class Stall(Ask[int]):
    """Blocks the event loop for `seconds`. The reply is the id of the handler's process."""

    seconds: int
    holds_gil: bool = True


@app.agent("staller")
class Staller(Agent):
    """Sleeps in native code, which uses no CPU."""

    @handler
    async def stall(self, message: Stall) -> int:
        (ctypes.PyDLL if message.holds_gil else ctypes.CDLL)(None).sleep(message.seconds)
        return os.getpid()
