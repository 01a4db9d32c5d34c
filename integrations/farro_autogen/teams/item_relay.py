"""Lets an async generator yield the items that a step's function produces."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any

type EmitItem[T] = Callable[[T], Awaitable[None]]


async def relay_items[T](
    produce: Callable[[EmitItem[T]], Coroutine[Any, Any, None]],
) -> AsyncGenerator[T]:
    """Runs `produce` in a task, which each emitted item pauses until the next one is requested."""
    queue: asyncio.Queue[tuple[T] | None] = asyncio.Queue()

    async def emit_item(item: T) -> None:
        queue.put_nowait((item,))
        await queue.join()

    task = asyncio.create_task(produce(emit_item))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while entry := await queue.get():
            yield entry[0]
            queue.task_done()
        task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])
