"""An index of OpenSearch or Elasticsearch. A document's version is its ticket.

It speaks HTTP itself. Few calls are needed, which the two products share, and each one's client is
for that product alone.
"""

import base64
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from tidemill.core.sink import Sink, Update
from tidemill.model.errors import Rejected, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import ENTRIES, Table
from tidemill.model.settings import expand
from tidemill.model.types import Type

TIMEOUT_S = 15
BULK_BYTES, MAX_ID_BYTES, SCROLL_ROWS = 5 << 20, 512, 2000
INDEX_NAME = re.compile(r"""(?![-_+.])[^\sA-Z\\/*?"<>|,#:]{1,255}""")
SPELLING = "opensearch://HOST:PORT/INDEX, or opensearch+https://USER:${PASSWORD}@HOST:PORT/INDEX"
FIELD_TYPES = {int: "long", float: "double", Decimal: "double", bool: "boolean", bytes: "binary"}
FIELD_TYPES |= {date: "date", datetime: "date"}
TEXT = {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}}
UNFIT = "mapper_parsing_exception", "document_parsing_exception"
RETRYABLE = 404, 408, 409, 429

_encode = msgspec.json.encode


class SearchIndex(Sink):
    """The index forgets a delete after a minute, so its versions alone cannot keep it right."""

    keeps_tickets = False

    def open(self) -> None:
        if not self.table:
            raise TidemillError("a search index takes a table's rows, and not alerts")
        url = urlsplit(self.url)
        try:
            address = url.hostname or "", url.port or 9200
        except ValueError:
            address = "", 0
        if not address[0] or url.query or not INDEX_NAME.fullmatch(index := unquote(url.path[1:])):
            raise TidemillError(f"an index is spelled {SPELLING}, and its name is in lower case")
        self._index, self._mapping = quote(index, safe=""), mapping(self.table)
        self._is_mapped = False
        self._headers = {"Content-Type": "application/json"} | expand(self.options.headers)
        if url.username:
            login = unquote(f"{url.username}:{url.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._connection = HTTPConnection(*address, TIMEOUT_S)
        if url.scheme.endswith("+https"):
            trust = ssl.create_default_context(cafile=expand(self.options.settings).get("ca"))
            self._connection = HTTPSConnection(*address, timeout=TIMEOUT_S, context=trust)

    def prepare(self) -> str:
        path = f"/{self._index}/_settings/index.uuid"
        if not (found := self._call("GET", path, unless=404)):
            self._create()
            found = self._call("GET", path)
        if len(found) > 1:
            raise TidemillError(f"{self._index} stands for several indexes, where a row needs one")
        if not self._is_mapped:
            self._map_new_fields()
        return str(next(iter(found.values()))["settings"]["index"]["uuid"])

    def write(self, updates: Sequence[Update]) -> None:
        self.prepare()  # or the server would make a lost index again, and guess its mapping
        too_long = f"an _id takes {MAX_ID_BYTES} bytes at most"
        rejected = {u.id: too_long for u in updates if len(u.id) > MAX_ID_BYTES and u.record}
        body, ids = bytearray(), []
        for each in (update for update in updates if len(update.id) <= MAX_ID_BYTES):
            head = b'{"_id":%s,"version":%d,"version_type":"external_gte"}'
            head %= _encode(each.id.decode()), each.ticket
            if each.record is None:
                body += b'{"delete":%s}\n' % head
            else:
                body += b'{"index":%s}\n%s\n' % (head, _encode(each.record))
            ids.append(each.id)
            if len(body) > BULK_BYTES:
                rejected |= self._bulk(body, ids)
                body, ids = bytearray(), []
        if rejected := rejected | (self._bulk(body, ids) if ids else {}):
            raise Rejected(rejected)

    def held(self) -> Iterator[tuple[bytes, Record | None]]:
        if not self._call("POST", f"/{self._index}/_refresh", unless=404):
            return
        start = f"/{self._index}/_search?scroll=5m&allow_partial_search_results=false"
        page = self._call("POST", start, _encode({"size": SCROLL_ROWS, "sort": ["_doc"]}))
        while hits := page["hits"]["hits"]:
            yield from ((hit["_id"].encode(), hit.get("_source", {})) for hit in hits)
            more = {"scroll": "5m", "scroll_id": page["_scroll_id"]}
            page = self._call("POST", "/_search/scroll", _encode(more))
        with suppress(TidemillError):  # it ends by itself too
            self._call("DELETE", "/_search/scroll", _encode({"scroll_id": page["_scroll_id"]}), 404)

    def missing(self, updates: Sequence[Update]) -> set[bytes]:
        ids = _encode({"ids": [each.id.decode() for each in updates]})
        documents = self._call("POST", f"/{self._index}/_mget?_source=false", ids)["docs"]
        return {each["_id"].encode() for each in documents if each.get("found") is False}

    def close(self) -> None:
        self._connection.close()

    def _create(self) -> None:
        """Give it our mapping only if no template supplies one, which ours would override."""
        template = None
        with suppress(TidemillError):  # this needs a privilege that the user may lack
            template = self._call("POST", f"/_index_template/_simulate_index/{self._index}")
        is_mapped = template and template.get("template", {}).get("mappings")
        try:
            self._call("PUT", f"/{self._index}", _encode({} if is_mapped else self._mapping))
        except TidemillError as error:
            if "resource_already_exists" not in str(error):
                raise

    def _map_new_fields(self) -> None:
        """In an index that we made, the server must not guess a type from the first value."""
        [index] = self._call("GET", f"/{self._index}/_mapping").values()
        known, ours = index["mappings"].get("properties", {}), self._mapping["mappings"]
        new = {name: kind for name, kind in ours["properties"].items() if name not in known}
        if new and index["mappings"].get("_meta") == ours["_meta"]:
            self._call("PUT", f"/{self._index}/_mapping", _encode({"properties": new}))
        self._is_mapped = True

    def _bulk(self, body: bytearray, ids: list[bytes]) -> dict[bytes, str]:
        path = f"/{self._index}/_bulk?filter_path=errors,items.*.status,items.*.error"
        answer, rejected = self._call("POST", path, bytes(body)), {}
        for id, item in zip(ids, answer["items"], strict=True) if answer["errors"] else ():
            [outcome] = item.values()
            if error := outcome.get("error"):
                if outcome["status"] != 400 or _is_about_the_index(error):
                    raise _failure(outcome["status"], error)
                rejected[id] = _reason(error)
                if error.get("type") in UNFIT:
                    rejected[id] += ". If the field has a new type, name a new index in the `url`"
        return rejected

    def _call(self, method: str, path: str, body: bytes | None = None, unless: int = 0) -> Any:
        """Return its answer, or None if that has the status `unless`."""
        self._connection.request(method, path, body, self._headers)
        with self._connection.getresponse() as answer:
            status, data = answer.status, answer.read()
        if status < 300 or status == unless:
            return None if status == unless else msgspec.json.decode(data)
        error: Any = {"type": answer.reason}
        with suppress(LookupError, TypeError, ValueError):
            error = msgspec.json.decode(data)["error"]
        raise _failure(status, error)


def mapping(table: Table) -> dict[str, Any]:
    """What lies within a `json` field is left to the server, but never taken for a date."""
    properties = _properties(table.types, table.key.fields)
    if table.entry:
        properties[ENTRIES] = {"type": "nested", "properties": _properties(table.entry.types, ())}
    return {
        "mappings": {
            "_meta": {"made_by": "tidemill"},
            "date_detection": False,
            "properties": properties,
        }
    }


def _properties(types: Mapping[str, Type], key: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, kind in types.items():
        if kind.python is str:
            found[name] = {"type": "keyword"} if name in key else TEXT
        elif kind.python in FIELD_TYPES:
            found[name] = {"type": FIELD_TYPES[kind.python]}
    return found


def _is_about_the_index(error: Any) -> bool:
    return bool(re.match("index_|cluster_block", error.get("type", "")))


def _reason(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    cause = f" ({_reason(error['caused_by'])})" if "caused_by" in error else ""
    return ": ".join(filter(None, map(error.get, ("type", "reason")))) + cause


def _failure(status: int, error: Any) -> Exception:
    """A conflict of versions may pass: the next try has a higher ticket."""
    is_blocked = isinstance(error, dict) and _is_about_the_index(error)
    kind = ConnectionError if status in RETRYABLE or status >= 500 or is_blocked else TidemillError
    return kind(f"it answered {status}, {_reason(error)}")
