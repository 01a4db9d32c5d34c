"""A fake payment provider, which makes one refund for each idempotency key."""

from typing import Any, Self

from aiohttp import web
from scripted_model import start_local_server


class PaymentServer:
    """An HTTP server that handles ``POST /refunds``. `refunds` has each refund by its key."""

    def __init__(self) -> None:
        self.refunds: dict[str, dict[str, Any]] = {}

    async def __aenter__(self) -> Self:
        self._runner, self.url = await start_local_server("/refunds", self.handle_refund)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._runner.cleanup()

    async def handle_refund(self, request: web.Request) -> web.Response:
        refund = self.refunds.setdefault(request.headers["Idempotency-Key"], await request.json())
        return web.Response(text=f"Refunded {refund['cents']} cents.")
