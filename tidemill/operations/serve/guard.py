"""Reading on this machine is free. Any write, and any other address, needs the token.

Control runs code, so it has a token of its own. Tokens come in a header and never in a cookie, so
no other site's page can send one.
"""

import hmac
import os
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidemill.model.errors import TidemillError

VARIABLE, CONTROL_VARIABLE = "TIDEMILL_TOKEN", "TIDEMILL_CONTROL_TOKEN"
CONTROL, SHORTEST_CONTROL_TOKEN = "/control", 16
MAX_BODY_BYTES = 8 << 20
PAGES = "/", "/docs"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_control_token(other: str) -> str:
    token = os.environ.get(CONTROL_VARIABLE, "")
    if len(token) < SHORTEST_CONTROL_TOKEN or token == other:
        raise TidemillError(
            f"--control lets its holder run code: set {CONTROL_VARIABLE} to a secret of its own, "
            f"of {SHORTEST_CONTROL_TOKEN} characters or more, as from `openssl rand -hex 16`"
        )
    return token


class Guard:
    def __init__(self, app: ASGIApp, token: str, control_token: str, is_public: bool) -> None:
        self._app, self._is_public = app, is_public
        self._token, self._control_token = token, control_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        answer = self._app
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            challenge = {"WWW-Authenticate": "Bearer"} if refusal[0] == 401 else {}
            answer = JSONResponse({"detail": refusal[1]}, refusal[0], challenge)
        await answer(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers, path = Headers(scope=scope), scope["path"]
        if path.startswith(CONTROL):
            if not self._control_token:
                return 403, "control is off: start `tidemill serve` with --control"
            if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
                return 403, "control is only for this server's own page"
            return _unless_given(headers, [self._control_token])
        if scope["method"] in ("GET", "HEAD"):
            # The console's own files hold no data. The name is checked because a web page can
            # point one of its own at 127.0.0.1.
            if path in PAGES or path.startswith("/console/"):
                return None
            if not self._is_public and is_loopback(_host(headers)):
                return None
        if not self._token:
            return 403, f"this needs a token: set {VARIABLE} where the server starts"
        return _unless_given(headers, [self._token, self._control_token])


def _unless_given(headers: Headers, tokens: list[str]) -> tuple[int, str] | None:
    given = headers.get("authorization", "").encode("latin-1")
    if not any(hmac.compare_digest(given, f"Bearer {each}".encode()) for each in tokens if each):
        return 401, "this needs the header `Authorization: Bearer TOKEN`"
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return 413, f"give a Content-Length, of at most {MAX_BODY_BYTES >> 20} MiB"
    return None


def _host(headers: Headers) -> str | None:
    try:
        return urlsplit("//" + headers.get("host", "")).hostname
    except ValueError:
        return None
