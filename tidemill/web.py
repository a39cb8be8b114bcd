"""One HTTP request."""

import urllib.request
from collections.abc import Mapping
from urllib.error import HTTPError

from tidemill.model.errors import InputError

MAX_BODY_BYTES = 256 << 20


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn a POST into a GET, and hand the headers to another host."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def request(url: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float) -> bytes:
    asking = urllib.request.Request(url, body, dict(headers))
    try:
        with urllib.request.build_opener(_NoRedirects).open(asking, timeout=timeout_s) as answer:
            data: bytes = answer.read(MAX_BODY_BYTES + 1)
    except HTTPError as error:
        error.close()
        raise InputError(f"the server answered {error.code} {error.reason}") from None
    if len(data) > MAX_BODY_BYTES:
        raise InputError(f"the answer is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return data
