"""Calls to HBase's Thrift gateways, with timeouts, failover and bounded retries."""

import logging
import queue
import random
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import parse_qsl, urlsplit

import happybase
import msgspec
import tenacity
from Hbase_thrift import Hbase  # made by happybase
from Hbase_thrift import IOError as HBaseError
from thriftpy2.thrift import TClient, TException
from thriftpy2.transport import TBufferedTransport, TSocket, TTransportException

from tidemill.model.errors import LoginError, StoreError
from tidemill.stores.transports import CONNECT_S, Http, Messages, Sasl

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
SHUNNED_S = 30
"""For this long after a gateway has failed, calls go to the others."""
BUFFER_BYTES = 64 << 10

log = logging.getLogger("tidemill")
# thriftpy2 logs a traceback for each refused connection, which we report ourselves.
logging.getLogger("thriftpy2.transport.socket").setLevel(logging.CRITICAL)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    timeout_s: float = 60
    retry_s: float = 180
    transport: Literal["buffered", "framed", "http", "https"] = "buffered"
    protocol: Literal["binary", "compact"] = "binary"
    auth: Literal["none", "kerberos"] = "none"
    service: str = ""
    ca: str = ""

    def __post_init__(self) -> None:
        if self.auth == "kerberos" and self.transport == "framed":
            raise ValueError("a gateway does not take Kerberos with the framed transport")
        if self.ca and self.transport != "https":
            raise ValueError("`ca` is for transport=https, which alone has TLS")


class Endpoint:
    """One gateway, with its idle connections."""

    def __init__(self, address: str) -> None:
        url = urlsplit(f"//{address}")
        if not url.hostname or url.username:
            raise ValueError("each gateway is HOST:PORT, with no user")
        self.host, self.port = url.hostname, url.port or 9090
        self.idle: queue.LifoQueue[happybase.Connection] = queue.LifoQueue()
        self.failed_at = -float(SHUNNED_S)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                self.idle.get_nowait().close()


class Gateway:
    """All those that a store's URL names. Calls take them in turn."""

    def __init__(self, location: str) -> None:
        try:
            url = urlsplit(location)
            self.endpoints = list(map(Endpoint, url.netloc.split(",")))
            self.options = msgspec.convert(dict(parse_qsl(url.query)), Options, strict=False)
        except ValueError as error:
            raise StoreError(f"an HBase store is spelled {FORM}: {error}") from error
        self.prefix = table_prefix(url.path.strip("/"))
        self.name = f"HBase at {', '.join(map(str, self.endpoints))}"
        self._trust = _trust(self.options.ca) if self.options.transport == "https" else None
        self._has_answered = False
        self._turns = count(random.randrange(len(self.endpoints)))

    def call(
        self, action: Callable[[happybase.Connection], T], *, retry: bool = True, needs: str = ""
    ) -> T:
        """Run an action that is safe to repeat, on a connection of its own.

        It `needs` some right on some table, which a refusal then names.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_delay(self.options.retry_s if retry else 0),
            wait=tenacity.wait_random_exponential(0.05, max=5),
            before_sleep=self._warn,
            reraise=True,
        )
        try:
            return retrying(lambda: self._on_any(action))
        except (OSError, TException, LoginError) as error:
            raise StoreError(f"{self.name}: {self.describe(error, needs)}") from error

    def on(self, endpoint: Endpoint, action: Callable[[happybase.Connection], T]) -> T:
        """Try an action on one gateway. An idle connection that it has dropped is no failure."""
        try:
            return self._using(endpoint, endpoint.idle.get_nowait(), action)
        except (queue.Empty, ConnectionError, TTransportException) as error:
            if getattr(error, "type", None) == TTransportException.TIMED_OUT:
                raise
        return self._using(endpoint, self._connect(endpoint), action)

    def describe(self, error: BaseException | None, needs: str = "") -> str:
        message = getattr(error, "message", None) or str(error)
        text = message.decode(errors="replace") if isinstance(message, bytes) else message
        if "Could not connect" in text or isinstance(error, ConnectionRefusedError):
            return "cannot connect; is the Thrift gateway running?"
        if "AccessDeniedException" in text and needs:
            user = re.search(r"user[= ]'?([^\s,']+)", text)
            return f"{user[1] if user else 'this user'} lacks the right {needs}: ask for a `grant`"
        if "NamespaceNotFoundException" in text:
            return f"it has no namespace {self.prefix.partition(':')[0]}: ask for one to be made"
        if not self._has_answered and isinstance(error, OSError | TTransportException):
            return f"{text}; do `transport` and `auth` in the URL match the gateway's?"
        return text.partition("\n")[0][:500]

    def close(self) -> None:
        for endpoint in self.endpoints:
            endpoint.close()

    def _on_any(self, action: Callable[[happybase.Connection], T]) -> T:
        """Move on at once from a gateway that fails. What HBase itself says, any would say."""
        turn, since = next(self._turns), time.monotonic() - SHUNNED_S
        sound = [each for each in self.endpoints if each.failed_at < since]
        others = sorted(set(self.endpoints).difference(sound), key=lambda each: each.failed_at)
        turn %= len(sound) or 1
        *firsts, last = *sound[turn:], *sound[:turn], *others
        for endpoint in firsts:
            try:
                return self.on(endpoint, action)
            except (OSError, TException, LoginError) as error:
                if isinstance(error, HBaseError) or any(name in repr(error) for name in PERMANENT):
                    raise
                endpoint.failed_at = time.monotonic()
        return self.on(last, action)

    def _using(
        self,
        endpoint: Endpoint,
        connection: happybase.Connection,
        action: Callable[[happybase.Connection], T],
    ) -> T:
        try:
            result = action(connection)
        except BaseException:
            # The gateway drops idle sockets, so the others are probably as dead as this one.
            connection.close()
            endpoint.close()
            raise
        endpoint.idle.put(connection)
        self._has_answered = True
        return result

    def _connect(self, endpoint: Endpoint) -> happybase.Connection:
        options, address = self.options, (endpoint.host, endpoint.port)
        connection = happybase.Connection(
            *address,
            autoconnect=False,
            table_prefix=self.prefix or None,
            table_prefix_separator="",
            transport="framed" if options.transport == "framed" else "buffered",
            protocol=options.protocol,
        )
        is_kerberos = options.auth == "kerberos"
        messages: Messages | None = None
        if options.transport in ("http", "https"):
            service = (options.service or "HTTP") if is_kerberos else ""
            messages = Http(*address, options.timeout_s, self._trust, service)
        elif is_kerberos:
            messages = Sasl(*address, options.timeout_s, options.service or "hbase")
        # happybase has no way to take a transport, or to wait less long for a connection.
        if messages:
            connection.transport = TBufferedTransport(messages, BUFFER_BYTES)
        else:
            waits = int(1000 * options.timeout_s), int(1000 * min(CONNECT_S, options.timeout_s))
            plain = TSocket(*address, socket_timeout=waits[0], connect_timeout=waits[1])
            connection.transport = connection._transport_class(plain)
        protocol = connection._protocol_class(connection.transport, decode_response=False)
        connection.client = TClient(Hbase, protocol)
        connection.open()
        return connection

    def _warn(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number % 10 == 3 and state.outcome:
            log.warning("%s: %s; retrying", self.name, self.describe(state.outcome.exception()))


def table_prefix(path: str) -> str:
    """Return what a store's table names begin with, given PREFIX, NAMESPACE: or both."""
    return path if not path or path.endswith(":") else f"{path}_"


def _trust(ca: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=Path(ca).expanduser() if ca else None)
    except OSError as error:
        raise StoreError(f"cannot read the certificates in {ca}: {error.strerror}") from None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, LoginError):
        return error.may_pass
    return isinstance(error, OSError | TException) and not any(
        name in repr(error) for name in PERMANENT
    )
