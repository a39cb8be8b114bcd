"""The event loop in which one thread's async executors run."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from tidemill.model.errors import TidemillError
from tidemill.model.spec import Pace

Async = Callable[..., Awaitable[Any]]


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def settle(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def call(self, pace: Pace, execute: Async, *inputs: Any) -> Any:
        return self.settle(_timed(pace, execute, inputs))

    def map(self, pace: Pace, execute: Async, columns: Sequence[list[Any]]) -> Iterator[Any]:
        """Yield the results in order, up to the first failure. None is begun after one."""
        waiting = enumerate(zip(*columns, strict=True))
        results: dict[int, Any] = {}
        errors: dict[int, Exception] = {}

        async def work() -> None:
            while not errors and (call := next(waiting, None)):
                try:
                    results[call[0]] = await _timed(pace, execute, call[1])
                except Exception as error:
                    errors[call[0]] = error

        async def together() -> None:
            await asyncio.gather(*(work() for _ in range(min(pace.concurrency, len(columns[0])))))

        self.settle(together())
        for number in range(len(columns[0])):
            if number in errors:
                raise errors[number]
            yield results[number]

    def close(self) -> None:
        self._loop.close()


async def _timed(pace: Pace, execute: Async, inputs: Sequence[Any]) -> Any:
    try:
        async with asyncio.timeout(pace.timeout_s) as timeout:
            return await execute(*inputs)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise TidemillError(f"no result within its timeout_s of {pace.timeout_s:g}") from None
