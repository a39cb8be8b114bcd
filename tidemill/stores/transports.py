"""The ways to a secured Thrift gateway, which happybase lacks: SASL with Kerberos, and HTTP."""

import http.client
import io
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

from tidemill import kerberos
from tidemill.model.errors import LoginError

CONNECT_S = 5
START, OK, COMPLETE = 1, 2, 5
"""The kinds of message in Thrift's SASL handshake. Any other is a refusal."""
AUTHENTICATION, INTEGRITY, PRIVACY = 1, 2, 4
"""The layers that a server may offer, as bits. RFC 4752 has them."""
MAX_HANDSHAKE_BYTES = 1 << 20


class Messages:
    """A Thrift transport that sends each call, and gets each answer, as a whole."""

    def __init__(self) -> None:
        self._call, self._answer = bytearray(), io.BytesIO()

    def write(self, data: bytes) -> None:
        self._call += data

    def flush(self) -> None:
        call, self._call = bytes(self._call), bytearray()
        self._answer = io.BytesIO(self.exchange(call))

    def read(self, size: int) -> bytes:
        if not (data := self._answer.read(size)):
            raise ConnectionError("the gateway's answer was cut short")
        return data

    def exchange(self, call: bytes) -> bytes:
        raise NotImplementedError


class Sasl(Messages):
    """For `hbase.thrift.security.qop`. It takes the strongest layer that the gateway offers."""

    def __init__(self, host: str, port: int, timeout_s: float, service: str) -> None:
        super().__init__()
        self._address, self._timeout_s, self._service = (host, port), timeout_s, service
        self._socket: socket.socket | None = None

    def is_open(self) -> bool:
        return bool(self._socket)

    def open(self) -> None:
        self._socket = socket.create_connection(self._address, min(CONNECT_S, self._timeout_s))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(self._timeout_s)
        self._send: Callable[[bytes], None] = self._socket.sendall
        self._file = self._socket.makefile("rb")
        try:
            with kerberos.explaining():
                self._shake_hands()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._socket:
            self._file.close()
            self._socket.close()
        self._socket = None

    def exchange(self, call: bytes) -> bytes:
        if self._layer == AUTHENTICATION:
            self._send(len(call).to_bytes(4) + call)
            return self._receive(int.from_bytes(self._receive(4)))
        with kerberos.explaining():
            wrapped = self._context.wrap(call, self._layer == PRIVACY).message
            self._send(len(wrapped).to_bytes(4) + wrapped)
            return bytes(
                self._context.unwrap(self._receive(int.from_bytes(self._receive(4)))).message
            )

    def _shake_hands(self) -> None:
        self._context: Any = kerberos.context(self._service, self._address[0], is_mutual=True)
        token = self._context.step()
        self._send(struct.pack(">BI", START, 6) + b"GSSAPI")
        while not self._context.complete:
            token = self._context.step(self._ask(OK, token)) or b""
        offered = self._context.unwrap(self._ask(OK, token)).message
        self._layer = next(
            each for each in (PRIVACY, INTEGRITY, AUTHENTICATION) if each & offered[0]
        )
        self._ask(COMPLETE, self._context.wrap(bytes([self._layer]) + offered[1:4], False).message)

    def _ask(self, kind: int, data: bytes) -> bytes:
        self._send(struct.pack(">BI", kind, len(data)) + data)
        kind, size = struct.unpack(">BI", self._receive(5))
        if size > MAX_HANDSHAKE_BYTES:
            raise LoginError("it does not speak SASL: check `transport` and `auth`")
        answer = self._receive(size)
        if kind not in (OK, COMPLETE):
            raise LoginError(f"it refused the Kerberos ticket: {answer.decode(errors='replace')}")
        return answer

    def _receive(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise ConnectionError("the gateway closed the connection")
        return data


class Http(Messages):
    """For `hbase.regionserver.thrift.http`. With a `service`, each call is signed by SPNEGO."""

    def __init__(
        self, host: str, port: int, timeout_s: float, trust: ssl.SSLContext | None, service: str
    ) -> None:
        super().__init__()
        self._host, self._timeout_s, self._service = host, timeout_s, service
        connect_s = min(CONNECT_S, timeout_s)
        self._connection = (
            http.client.HTTPSConnection(host, port, timeout=connect_s, context=trust)
            if trust
            else http.client.HTTPConnection(host, port, timeout=connect_s)
        )

    def is_open(self) -> bool:
        return bool(self._connection.sock)

    def open(self) -> None:
        try:
            self._connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise LoginError(
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}): use the "
                "host name that is in it, and give the file of its authority as `ca`"
            ) from None
        self._connection.sock.settimeout(self._timeout_s)

    def close(self) -> None:
        self._connection.close()

    def exchange(self, call: bytes) -> bytes:
        if not self.is_open():
            self.open()
        headers = {"Content-Type": "application/x-thrift"}
        if self._service:
            headers["Authorization"] = kerberos.negotiate(self._service, self._host)
        try:
            self._connection.request("POST", "/", call, headers)
            answer = self._connection.getresponse()
            body = answer.read()
        except http.client.HTTPException as error:
            raise ConnectionError(f"no answer in HTTP ({type(error).__name__})") from None
        if answer.status in (401, 403):
            cause = "refused the Kerberos ticket" if self._service else "asks for `auth=kerberos`"
            raise LoginError(f"it {cause} (HTTP {answer.status})")
        if answer.status != 200:
            raise ConnectionError(f"it answered HTTP {answer.status}")
        return body
