"""A table's copy in Redis. Each row has its ticket, so an older write never replaces a newer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from tidemill.core.sink import Replica, Update
from tidemill.model.errors import StoreError, TidemillError
from tidemill.model.records import pack
from tidemill.model.settings import expand, without_secrets
from tidemill.stores import Cells, Store

ROWS_PER_CALL = 500
TIMEOUT_S = 2
WRITE_RETRIES = 60
# KEYS: the sorted set of row keys, then a hash for each row.
# ARGV: the ticket, how long a removed row is remembered, then each row's key and cells.
REPLACE = """
for n = 2, #KEYS do
  local row, cells = ARGV[2 * n - 1], ARGV[2 * n]
  if tonumber(ARGV[1]) >= tonumber(redis.call("HGET", KEYS[n], "ticket") or 0) then
    redis.call("HSET", KEYS[n], "ticket", ARGV[1], "cells", cells)
    if cells == "" then
      redis.call("ZREM", KEYS[1], row)
      redis.call("PEXPIRE", KEYS[n], ARGV[2])
    else
      redis.call("ZADD", KEYS[1], 0, row)
      redis.call("PERSIST", KEYS[n])
    end
  end
end
"""
_unpack = msgspec.msgpack.Decoder(Cells).decode


class RedisCopy(Replica):
    """It is read only once a dump has filled it, and until Redis loses it."""

    def open(self) -> None:
        if not self.table:
            raise TidemillError("Redis takes a table's rows, and not alerts")
        self._rows, self._name = self.table.name, f"{self._state.job.name}.{self.table.name}"
        self._start = f"tidemill:{{{self._name}}}:".encode()
        # A write waits for Redis to come back. A read does not, since the store can answer it.
        self._client, self._quick = (_connect(self.options.url, n) for n in (WRITE_RETRIES, 1))

    def write(self, updates: Sequence[Update]) -> None:
        for ticket, some in groupby(updates, attrgetter("ticket")):
            self.replace({each.id: each.cells for each in some}, ticket)

    def replace(self, rows: Mapping[bytes, Cells], ticket: int) -> None:
        keys, lease_ms = list(rows), self._tuning.lease_ms
        for at in range(0, len(keys), ROWS_PER_CALL):
            page = keys[at : at + ROWS_PER_CALL]
            names = self._start + b"keys", *(self._start + b"row:" + key for key in page)
            values = (each for key in page for each in (key, pack(rows[key]) if rows[key] else b""))
            with self._failing():
                self._client.eval(REPLACE, len(names), *names, ticket, 2 * lease_ms, *values)

    def probe(self) -> None:
        with self._failing():
            self._quick.ping()

    def invalidate(self) -> None:
        with self._failing():
            self._client.delete(self._start + b"whole")

    def begin_fill(self) -> None:
        with self._failing():
            self._client.set(self._start + b"filling", 1)

    def fill(self, store: Store, start: bytes, stop: bytes | None, ticket: int) -> Iterator[None]:
        for page in store.pages(self._rows, start, stop):
            self.replace(page, ticket)
            yield
        while keys := self._keys(self._client, start, stop, ROWS_PER_CALL):
            self.replace({key: {} for key in keys - store.get(self._rows, keys).keys()}, ticket)
            start = keys[-1] + b"\0"
            yield

    def end_fill(self) -> None:
        with self._failing():
            if self._client.delete(self._start + b"filling"):
                self._client.set(self._start + b"whole", 1)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Cells]:
        with self._failing(), self._quick.pipeline(transaction=False) as calls:
            for key in keys:
                calls.hget(self._start + b"row:" + key, "cells")
            *found, is_whole = calls.exists(self._start + b"whole").execute()
        if not is_whole:
            raise StoreError(f"Redis lacks some of {self._name}: run `tidemill rebuild`")
        return {key: _unpack(cells) for key, cells in zip(keys, found, strict=True) if cells}

    def scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        rows: dict[bytes, Cells] = {}
        while wanted := limit - len(rows):  # a row may go between the two calls
            rows |= self.get(keys := self._keys(self._quick, start, stop, wanted))
            if len(keys) < wanted:
                break
            start = keys[-1] + b"\0"
        return rows

    def _keys(self, client: Any, start: bytes, stop: bytes | None, limit: int) -> list[bytes]:
        edges = b"[" + start, b"(" + stop if stop else b"+"
        with self._failing():
            return list(client.zrangebylex(self._start + b"keys", *edges, 0, limit))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        from redis import RedisError

        try:
            yield
        except RedisError as error:
            problem = without_secrets(error, self.options.url)
            raise StoreError(f"the Redis of {self._name}: {problem}") from None


@cache
def _connect(url: str, retries: int) -> Any:
    try:
        import redis
        from redis.backoff import ExponentialBackoff
        from redis.retry import Retry

        retry = Retry(ExponentialBackoff(cap=3, base=0.01), retries)
        return redis.Redis.from_url(expand(url), socket_timeout=TIMEOUT_S, retry=retry)
    except (ModuleNotFoundError, ValueError) as error:
        raise TidemillError(f"a table's `redis`: {without_secrets(error, url)}") from None
