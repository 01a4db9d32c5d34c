"""The agents with runs that the tests of the CLI, the HTTP API and the dashboard use."""

import asyncio
from dataclasses import dataclass, field

from farro import (
    Agent,
    App,
    ConversationAgent,
    NonRetryableError,
    RetryPolicy,
    Run,
    RunContext,
    handler,
)
from harness.web_shop import Cat, Dog


@dataclass
class Receipt:
    order: str
    is_approved: bool


@dataclass
class Refund(Run[Receipt]):
    order: str
    needs_approval: bool = False


@dataclass
class ChoosePet(Run[str]):
    pass


@dataclass
class Refunded:
    order: str


@dataclass
class Controls:
    """Lets a test pause the model's stream, and make payments fail."""

    payment_errors: list[str] = field(default_factory=list)
    may_finish_reply: asyncio.Event | None = None


def create_support_app(controls=None):
    """Returns an app with the types "desk", which has runs, and "bot", a native conversation."""
    app, controls = App(), controls or Controls()

    async def stream_reply(run, text):
        run.emit_token(text[:3])
        if controls.may_finish_reply is not None:
            await controls.may_finish_reply.wait()
        run.emit_token(text[3:])
        return text

    async def pay():
        if controls.payment_errors:
            raise NonRetryableError(controls.payment_errors.pop())

    @app.agent("desk")
    class Desk(Agent):
        @handler
        async def refund(self, message: Refund, run: RunContext) -> Receipt:
            await self.run_step("model", stream_reply, run, "Checking")
            if message.needs_approval and not await run.wait_for_input(
                f"Refund {message.order}?", response_type=bool
            ):
                return Receipt(message.order, False)
            await self.run_step("pay", pay, retry=RetryPolicy(max_attempts=1))
            run.emit_event(Refunded(message.order))
            return Receipt(message.order, True)

        @handler
        async def choose_pet(self, message: ChoosePet, run: RunContext) -> str:
            return repr(await run.wait_for_input("Which?", response_type=Cat | Dog | int))

    @app.agent("bot")
    class Bot(ConversationAgent):
        async def respond(self, messages, run):
            match messages[-1].text.split(" ", 1):
                case ["refund", order]:
                    await self.run_step("model", stream_reply, run, "Checking")
                    if not await run.wait_for_input("Sure?", response_type=bool):
                        return "no"
                    run.emit_event(Refunded(order))
                    return "yes"
                case ["count"]:
                    return f"{await run.wait_for_input('How many?', response_type=int) + 1}"
                case ["hurry", seconds]:
                    return f"got {await run.wait_for_input('Name?', timeout=float(seconds))}"
                case ["sleep", seconds]:
                    await run.sleep(float(seconds))
                    return "awake"
            await self.run_step("model", stream_reply, run, "Thinking")
            return await self.run_step("model", stream_reply, run, "Hello there")

    return app
