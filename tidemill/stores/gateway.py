"""Calls to HBase's Thrift gateway, with timeouts, reconnection and bounded retries."""

import logging
import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeVar
from urllib.parse import parse_qsl, urlsplit

import happybase
import msgspec
import tenacity
from thriftpy2.thrift import TException

from tidemill.model.errors import StoreError

T = TypeVar("T")
FORM = "hbase://HOST:PORT/PREFIX"
# Server errors that no retry will cure.
PERMANENT = (
    "AccessDeniedException",
    "IllegalArgument",
    "NamespaceNotFoundException",
    "NoSuchColumnFamilyException",
    "TableNotFoundException",
)

log = logging.getLogger("tidemill")
# thriftpy2 logs a traceback for each refused connection, which we report ourselves.
logging.getLogger("thriftpy2.transport.socket").setLevel(logging.CRITICAL)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    timeout_s: float = 60
    retry_s: float = 180
    transport: Literal["buffered", "framed"] = "buffered"
    protocol: Literal["binary", "compact"] = "binary"


class Gateway:
    def __init__(self, location: str) -> None:
        try:
            url = urlsplit(location)
            self._address = url.hostname, url.port or 9090
            self._options = msgspec.convert(dict(parse_qsl(url.query)), Options, strict=False)
        except ValueError as error:
            raise StoreError(f"an HBase store is spelled {FORM}: {error}") from error
        if not url.hostname or url.username:
            raise StoreError(f"an HBase store is spelled {FORM}")
        self.prefix = url.path.strip("/") or None
        self.name = "HBase at {}:{}".format(*self._address)
        self._idle: queue.LifoQueue[happybase.Connection] = queue.LifoQueue()

    def call(self, action: Callable[[happybase.Connection], T], *, retry: bool = True) -> T:
        """Run an action that is safe to repeat, on a connection of its own."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_delay(self._options.retry_s if retry else 0),
            wait=tenacity.wait_random_exponential(0.05, max=5),
            before_sleep=self._warn,
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt(action))
        except (OSError, TException) as error:
            raise StoreError(f"{self.name}: {_describe(error)}") from error

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def _attempt(self, action: Callable[[happybase.Connection], T]) -> T:
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            connection = happybase.Connection(
                *self._address,
                timeout=int(self._options.timeout_s * 1000),
                table_prefix=self.prefix,
                transport=self._options.transport,
                protocol=self._options.protocol,
            )
        try:
            result = action(connection)
        except BaseException:
            # The gateway drops idle sockets, so the others are probably as dead as this one.
            connection.close()
            self.close()
            raise
        self._idle.put(connection)
        return result

    def _warn(self, state: tenacity.RetryCallState) -> None:
        # One failure is routine: it is how an idle connection is found to be closed.
        if state.attempt_number % 10 == 3 and state.outcome:
            log.warning("%s: %s; retrying", self.name, _describe(state.outcome.exception()))


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError | TException) and not any(
        name in repr(error) for name in PERMANENT
    )


def _describe(error: BaseException | None) -> str:
    message = getattr(error, "message", None) or str(error)
    text = message.decode(errors="replace") if isinstance(message, bytes) else message
    if "Could not connect" in text:
        return "cannot connect; is the Thrift gateway running?"
    return text.partition("\n")[0][:500]
