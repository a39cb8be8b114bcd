"""Read an HBase table that Tidemill did not write."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from tidemill.model.errors import StoreError
from tidemill.stores.gateway import Gateway

PAGE = 1000
Columns = dict[str, bytes]
"""By FAMILY:QUALIFIER."""


class ForeignTable:
    def __init__(self, location: str) -> None:
        url = urlsplit(location)
        self._name = url.path.strip("/")
        if url.scheme != "hbase" or not self._name:
            raise StoreError("an HBase table is spelled hbase://HOST:PORT/TABLE")
        self._gateway = Gateway(url._replace(path="").geturl())
        self._call = partial(self._gateway.call, needs=f"R on the table {self._name}")

    def get(self, keys: Collection[bytes], columns: Collection[str]) -> dict[bytes, Columns]:
        rows = self._call(lambda c: c.table(self._name).rows(list(keys), list(columns)))
        return {row: _named(cells) for row, cells in rows}

    def scan(self) -> Iterator[tuple[bytes, Columns]]:
        def page(start: bytes, connection: Any) -> list[Any]:
            return list(connection.table(self._name).scan(row_start=start, limit=PAGE))

        start = b""
        while rows := self._call(partial(page, start)):
            yield from ((row, _named(cells)) for row, cells in rows)
            start = rows[-1][0] + b"\0"

    def close(self) -> None:
        self._gateway.close()


def _named(cells: dict[bytes, bytes]) -> Columns:
    return {name.decode(errors="replace"): value for name, value in cells.items()}
