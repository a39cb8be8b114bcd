"""A table's copy in Redis. Each row has its ticket, so an older write never replaces a newer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import msgspec

from tidemill.errors import StoreError, TidemillError
from tidemill.job.conf import expand, without_secrets
from tidemill.job.model import Job
from tidemill.job.schemas import Table
from tidemill.protocol.state import State
from tidemill.schema import pack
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


class Copy:
    """It is read only once a dump has filled it, and until Redis loses it."""

    def __init__(self, url: str, name: str, retries: int) -> None:
        self._url, self._name = url, name
        self._start = f"tidemill:{{{name}}}:".encode()
        self._client = _connect(url, retries)

    def replace(self, rows: Mapping[bytes, Cells], ticket: int, lease_ms: int) -> None:
        keys = list(rows)
        for at in range(0, len(keys), ROWS_PER_CALL):
            page = keys[at : at + ROWS_PER_CALL]
            names = self._start + b"keys", *(self._start + b"row:" + key for key in page)
            values = (each for key in page for each in (key, pack(rows[key]) if rows[key] else b""))
            with self._failing():
                self._client.eval(REPLACE, len(names), *names, ticket, 2 * lease_ms, *values)

    def probe(self) -> None:
        with self._failing():
            self._client.ping()

    def distrust(self) -> None:
        with self._failing():
            self._client.delete(self._start + b"whole")

    def fill(self, store: Store, table: str, run: int, lease_ms: int) -> None:
        """Make it the same as the store. Under a dump's first ticket, so that any build wins."""
        with self._failing():
            self._client.set(self._start + b"filling", 1)
            for page in store.pages(table):
                self.replace(page, run, lease_ms)
            start = b""
            while keys := self._keys(start, None, ROWS_PER_CALL):
                self.replace(
                    {key: {} for key in keys - store.get(table, keys).keys()}, run, lease_ms
                )
                start = keys[-1] + b"\0"
            if self._client.delete(self._start + b"filling"):
                self._client.set(self._start + b"whole", 1)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Cells]:
        with self._failing(), self._client.pipeline(transaction=False) as calls:
            for key in keys:
                calls.hget(self._start + b"row:" + key, "cells")
            *found, is_whole = calls.exists(self._start + b"whole").execute()
        if not is_whole:
            raise StoreError(f"Redis lacks some of {self._name}: run `tidemill rebuild`")
        return {key: _unpack(cells) for key, cells in zip(keys, found, strict=True) if cells}

    def scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        rows: dict[bytes, Cells] = {}
        while wanted := limit - len(rows):  # a row may go between the two calls
            rows |= self.get(keys := self._keys(start, stop, wanted))
            if len(keys) < wanted:
                break
            start = keys[-1] + b"\0"
        return rows

    def _keys(self, start: bytes, stop: bytes | None, limit: int) -> list[bytes]:
        edges = b"[" + start, b"(" + stop if stop else b"+"
        with self._failing():
            return list(self._client.zrangebylex(self._start + b"keys", *edges, 0, limit))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        from redis import RedisError

        try:
            yield
        except RedisError as error:
            problem = without_secrets(error, self._url)
            raise StoreError(f"the Redis of {self._name}: {problem}") from None


def copies(state: State) -> dict[str, Copy]:
    tables = () if state.noted("scratch") else state.job.tables.values()
    return {table.name: copy_of(state.job, table) for table in tables if table.redis}


def copy_of(job: Job, table: Table, retries: int = WRITE_RETRIES) -> Copy:
    return Copy(table.redis or "", f"{job.name}.{table.name}", retries)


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
