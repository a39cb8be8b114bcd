"""Threads whose errors reach someone."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(
    run: Callable[[], None], close: Callable[[], None], fail: Callable[[BaseException], None]
) -> threading.Thread:
    """`close` runs in the same thread, since executors may hold things that belong to it."""

    def both() -> None:
        for action in run, close:
            try:
                action()
            except BaseException as error:
                fail(error)

    (thread := threading.Thread(target=both, daemon=True)).start()
    return thread


def settle(future: Future[T], action: Callable[[], T]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)


def in_background(action: Callable[[], T]) -> Future[T]:
    """Signals reach only the main thread, and an engine must not keep it from them."""
    threading.Thread(target=settle, args=(outcome := Future[T](), action), daemon=True).start()
    return outcome
