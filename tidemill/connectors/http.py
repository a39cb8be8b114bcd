"""HTTP: a polled list of JSON objects, and a webhook for alerts."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from tidemill import web
from tidemill.core.sink import Sink, Update
from tidemill.core.source import Source
from tidemill.formats.alerts import fill
from tidemill.formats.json import read_json
from tidemill.formats.lines import respelled
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import expand

POLL_TIMEOUT_S, POST_TIMEOUT_S = 30, 10


class Http(Source):
    def rows(self, source: SourceSchema, cursor: Any = None) -> list[Record]:
        spec = source.options.poll
        assert spec
        found = read_json(
            web.request(self.input.location, expand(spec.headers), None, POLL_TIMEOUT_S)
        )
        for name in spec.path.split(".") if spec.path else ():
            if not isinstance(found, dict) or name not in found:
                raise InputError(f"the answer has no {name!r}")
            found = found[name]
        if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
            raise InputError("expected a list of JSON objects; if it lies deeper, give its `path`")
        given = {name for each in found for name in respelled(source, each)}
        for field in set(source.declared) - given if found and not source.is_event else ():
            raise InputError(unknown("field", field, given))
        return found


class Webhook(Sink):
    takes_rows = False

    def write(self, updates: Sequence[Update]) -> None:
        parts = urlsplit(self.url)
        rest = parts.path + f"?{parts.query}" * bool(parts.query)
        for each in updates:
            # The host is never filled in, so an event cannot choose where the request goes.
            path = fill(rest, each.record, lambda text: quote(text, safe="").replace(".", "%2E"))
            headers = {"Content-Type": "application/json", "Idempotency-Key": each.id.decode()}
            target, body = (
                f"{parts.scheme}://{parts.netloc}{path}",
                msgspec.json.encode(each.record),
            )
            web.request(target, headers | expand(self.options.headers), body, POST_TIMEOUT_S)
