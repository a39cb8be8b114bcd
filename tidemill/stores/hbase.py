"""HBase, through happybase and the Thrift1 gateway."""

import time
import zlib
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, TypeVar

import happybase
from happybase.util import bytes_increment
from Hbase_thrift import AlreadyExists, BatchMutation, Mutation, TScan  # made by happybase
from thriftpy2.thrift import TException

from tidemill.model.errors import LoginError, StoreError
from tidemill.stores.base import MAX_TICKET_LAG_MS, Cells, Sets, Store
from tidemill.stores.folds import Folds
from tidemill.stores.gateway import Gateway
from tidemill.stores.transports import CONNECT_S

T = TypeVar("T")
FAMILY = b"d"
COLUMN = b"d:"
FAMILY_OPTIONS = {"max_versions": 1, "bloom_filter_type": "ROW", "block_cache_enabled": True}
ROWS_PER_CALL = 2000
BYTES_PER_CALL = 1 << 20  # a framed gateway refuses 2 MB
CELL_BYTES = 32  # what Thrift puts around a name and a value
# A row costs HBase a fraction as much in a scan as in a get, but opening a scan takes two calls.
SHORTEST_RUN, SPARSEST = 100, 2
MEMBERS_PER_CALL = 10_000
# A get returns a row whole, however wide. So one member in this many also marks its set with the
# empty qualifier: a large set is all but sure to be marked, and marked sets are read in pages.
MEMBERS_PER_MARK = 1024

RowMutations = tuple[bytes, list[Any], int]
"""A row's key, its mutations, and their rough size."""


class HBaseStore(Store):
    def __init__(self, location: str) -> None:
        self.location = location
        self._gateway = Gateway(location)
        self._existing: set[str] = set()
        self._folds = Folds(self._get, self.swap)

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        return self._folds.unfold(table, self._get(table, list(keys)))

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        def page(start: bytes, limit: int) -> dict[bytes, Cells]:
            if stop and start >= stop:
                return {}
            return self._scan(table, TScan(startRow=start, stopRow=stop, caching=limit), limit)

        return self._folds.scan(table, start, limit, page)

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        self._put(table, self._folds.put(table, rows), None)

    def delete(self, table: str, rows: Sets) -> None:
        self._delete(table, self._folds.delete(table, rows), None)

    def prune(self, table: str, rows: Sets) -> None:
        self._delete(table, plain := self._folds.delete(table, rows), None)
        self._folds.count_markers(table, plain)

    def replace(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        # Put first, so that a live row never vanishes. A delete at the ticket would hide the put.
        self._put(table, rows, ticket)
        self._clear(table, rows, ticket - 1)

    def overwrite(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        self._put(table, rows, ticket)

    def ticket(self, table: str) -> int:
        def take(connection: happybase.Connection) -> int:
            cell = connection.table(table).name, b"ticket", COLUMN + b"n"
            while True:
                ticket: int = connection.client.atomicIncrement(*cell, 2)
                now = int(time.time() * 500) * 2
                if ticket >= now - MAX_TICKET_LAG_MS:
                    return ticket
                # Workers that each added the gap would run far ahead, so only one may set it.
                catch_up = Mutation(False, cell[2], now.to_bytes(8))
                connection.client.checkAndPut(*cell, ticket.to_bytes(8), catch_up, {})

        self._create(table)
        return self._call("RW", table, take)

    def swap(self, table: str, key: bytes, name: bytes, old: bytes | None, new: bytes) -> bool:
        def check_and_put(connection: happybase.Connection) -> bool:
            cell = connection.table(table).name, key, COLUMN + name
            return bool(
                connection.client.checkAndPut(*cell, old, Mutation(False, cell[2], new), {})
            )

        self._create(table)
        if self._call("RW", table, check_and_put):
            return True
        # If a reply was lost, the retry found what the first call had written.
        return self._get(table, [key]).get(key, {}).get(name) == new

    def last_ticket(self, table: str) -> int:
        return int.from_bytes(self.get(table, [b"ticket"]).get(b"ticket", {}).get(b"n", b""))

    def add(self, table: str, sets: Sets) -> None:
        self._put(table, _marked(sets), None)

    def enter(self, table: str, sets: Sets, ticket: int) -> None:
        self._put(table, _marked(sets), ticket)

    def withdraw(self, table: str, sets: Sets, ticket: int) -> None:
        self._delete(table, sets, ticket - 1)

    def sweep(self, table: str, prefix: bytes, ticket: int | None) -> None:
        self._clear(table, self._keys(table, prefix), ticket and ticket - 1)

    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        marked = self._get(table, list(keys), [COLUMN])
        small = [key for key in keys if key not in marked]
        for at in range(0, len(small), 500):
            for key, cells in self.get(table, small[at : at + 500]).items():
                if members := sorted(member for member in cells if member > after)[:limit]:
                    yield key, members
        for key in marked:
            if members := self._wide_row(table, key, limit, after):
                yield key, members

    def set_keys(self, table: str) -> Iterator[bytes]:
        return self._keys(table, b"")

    def drop(self, table: str, holds_sets: bool = False) -> None:
        def delete(connection: happybase.Connection) -> None:
            if table.encode() in connection.tables():
                connection.delete_table(table, disable=True)

        self._call("C", table, delete)
        self._existing.discard(table)

    def probe(self) -> None:
        self._gateway.call(lambda connection: connection.tables(), retry=False)

    def faults(self) -> Iterator[tuple[str, str]]:
        """Ask each gateway by itself, briefly. Yield its address, and what is wrong or nothing."""
        with closing(gateway := Gateway(self.location)):
            gateway.options.timeout_s = min(gateway.options.timeout_s, 2 * CONNECT_S)
            for endpoint in gateway.endpoints:
                try:
                    gateway.on(endpoint, lambda connection: connection.tables())
                except (OSError, TException, LoginError) as error:
                    yield str(endpoint), gateway.describe(error)
                else:
                    yield str(endpoint), ""

    def family(self, table: str) -> dict[str, Any] | None:
        """Return the settings of a table's family, or None if there is no such table."""
        self._get(table, [b"ticket"])
        if table not in self._existing:
            return None
        return dict(self._call("C", table, lambda c: c.table(table).families()).get(FAMILY, {}))

    def server_time(self, table: str, key: bytes) -> int:
        """Write a cell, and return the time in milliseconds that its region server gave it."""
        self.put(table, {key: {b"now": b""}})
        row = self._call("R", table, lambda c: c.table(table).row(key, include_timestamp=True))
        self.delete(table, {key: [b"now"]})
        return int(row[COLUMN + b"now"][1])

    def close(self) -> None:
        self._gateway.close()

    def _keys(self, table: str, prefix: bytes) -> Iterator[bytes]:
        start, stop, only = prefix, bytes_increment(prefix), b"FirstKeyOnlyFilter()"
        while rows := self._scan(table, TScan(start, stop, caching=1000, filterString=only), 1000):
            yield from rows
            start = max(rows) + b"\0"

    def _wide_row(self, table: str, key: bytes, limit: int, after: bytes) -> list[bytes]:
        members: list[bytes] = []
        while size := min(MEMBERS_PER_CALL, limit - len(members)):
            rest = b"ColumnRangeFilter('%s\0', true, '', false)" % after.replace(b"'", b"''")
            scan = TScan(key, key + b"\0", caching=1, filterString=rest, batchSize=size)
            if not (cells := self._scan(table, scan, 1).get(key)):
                break
            members += sorted(cells)
            after = members[-1]
        return members

    def _get(self, table: str, keys: list[bytes], columns: Any = None) -> dict[bytes, Cells]:
        def get(chunk: list[bytes], client: Any, name: bytes) -> Any:
            return client.getRowsWithColumns(name, chunk, columns, {})

        # Only a get of one row says that the table is missing. One of many just fails.
        if len(keys) > 1 and table not in self._existing:
            self._read(table, partial(get, keys[:1]))
            if table not in self._existing:
                return {}
        rows: dict[bytes, Cells] = {}
        runs, keys = _dense_runs(keys) if not columns else ([], keys)
        for run in runs:
            most = SPARSEST * len(run)
            page = self._scan(table, TScan(run[0], run[-1] + b"\0", caching=most), most)
            rows |= {key: page[key] for key in run if key in page}
            if len(page) == most:  # longer keys lie between
                keys += run[bisect(run, max(page)) :]
        for at in range(0, len(keys), ROWS_PER_CALL):
            rows |= self._read(table, partial(get, keys[at : at + ROWS_PER_CALL]))
        return rows

    def _scan(self, table: str, scan: Any, limit: int) -> dict[bytes, Cells]:
        # A scanner lives for one page, so it cannot expire, and a retry resumes the scan.
        def page(client: Any, name: bytes) -> Any:
            scanner = client.scannerOpenWithScan(name, scan, {})
            results = client.scannerGetList(scanner, limit)
            client.scannerClose(scanner)
            return results

        return self._read(table, page)

    def _read(self, table: str, read: Callable[[Any, bytes], Any]) -> dict[bytes, Cells]:
        try:
            results = self._call("R", table, lambda c: read(c.client, c.table(table).name))
        except StoreError as error:
            if "TableNotFoundException" in repr(error.__cause__) and table not in self._existing:
                return {}
            raise
        self._existing.add(table)
        return {
            result.row: {
                column[2:]: cell.value
                for column, cell in result.columns.items()
                if column.startswith(COLUMN)
            }
            for result in results
        }

    def _put(self, table: str, rows: Mapping[bytes, Cells], timestamp: int | None) -> None:
        puts = (
            (
                key,
                [Mutation(False, COLUMN + name, value) for name, value in cells.items()],
                sum(map(len, cells.values())) + sum(map(len, cells)) + CELL_BYTES * len(cells),
            )
            for key, cells in rows.items()
        )
        self._mutate(table, puts, timestamp)

    def _delete(self, table: str, rows: Sets, timestamp: int | None) -> None:
        deletes = (
            (
                key,
                [Mutation(True, COLUMN + name) for name in names],
                sum(map(len, names)) + CELL_BYTES * len(names),
            )
            for key, names in rows.items()
        )
        self._mutate(table, deletes, timestamp)

    def _clear(self, table: str, keys: Iterable[bytes], timestamp: int | None) -> None:
        everything = [Mutation(True, FAMILY)]
        self._mutate(table, ((key, everything, CELL_BYTES) for key in keys), timestamp)

    def _mutate(self, table: str, rows: Iterable[RowMutations], timestamp: int | None) -> None:
        """Send them in calls of bounded size."""

        def send(batch: list[Any], connection: happybase.Connection) -> None:
            name = connection.table(table).name
            if timestamp is None:
                connection.client.mutateRows(name, batch, {})
            else:
                connection.client.mutateRowsTs(name, batch, timestamp, {})

        for batch in _calls(rows):
            self._create(table)
            self._call("W", table, partial(send, batch))

    def prepare(self, tables: Collection[str]) -> None:
        with ThreadPoolExecutor() as threads:  # each takes the master a second or two
            list(threads.map(self._create, tables))

    def _create(self, table: str) -> None:
        def create(connection: happybase.Connection) -> None:
            with suppress(AlreadyExists):
                connection.create_table(table, {FAMILY.decode(): FAMILY_OPTIONS})

        def await_it(connection: happybase.Connection) -> None:
            try:
                connection.table(table).row(b"ticket")
            except Exception as error:
                if "TableNotFoundException" in repr(error):  # another worker is halfway through
                    raise TimeoutError(f"table {table} is still being created") from None
                raise

        if table not in self._existing:
            self._get(table, [b"ticket"])  # a list of the tables may need more rights than this
        if table not in self._existing:
            self._call("C", table, create)
            self._call("R", table, await_it)
            self._existing.add(table)

    def _call(self, right: str, table: str, action: Callable[[happybase.Connection], T]) -> T:
        name = self._gateway.prefix + table
        subject = f"the namespace of {name}" if right == "C" else f"the table {name}"
        return self._gateway.call(action, needs=f"{right} on {subject}")


def _dense_runs(keys: list[bytes]) -> tuple[list[list[bytes]], list[bytes]]:
    """Return the runs of keys that end in close numbers, as those of a page do, and the rest."""
    runs, others = [], []
    for _, group in groupby(sorted(keys), key=itemgetter(slice(-2))):
        while run := list(islice(group, ROWS_PER_CALL)):
            span = int.from_bytes(run[-1][-2:]) - int.from_bytes(run[0][-2:])
            if len(run) >= SHORTEST_RUN and span < SPARSEST * len(run):
                runs.append(run)
            else:
                others += run
    return runs, others


def _marked(sets: Sets) -> dict[bytes, Cells]:
    rows = {key: dict.fromkeys(members, b"") for key, members in sets.items()}
    for cells in rows.values():
        if any(zlib.crc32(member) % MEMBERS_PER_MARK == 0 for member in cells):
            cells[b""] = b""
    return rows


def _calls(rows: Iterable[RowMutations]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    waiting = 0
    for key, mutations, size in rows:
        if batch and (waiting + size > BYTES_PER_CALL or len(batch) == ROWS_PER_CALL):
            yield batch
            batch, waiting = [], 0
        if size > BYTES_PER_CALL:
            yield from ([BatchMutation(key, piece)] for piece in _narrowed(mutations))
        elif mutations:
            batch.append(BatchMutation(key, mutations))
            waiting += len(key) + size
    if batch:
        yield batch


def _narrowed(mutations: list[Any]) -> Iterator[list[Any]]:
    """Split a row that is too wide for one call. Its cells keep their order."""
    start = size = 0
    for at, cell in enumerate(mutations):
        more = len(cell.column) + len(cell.value or b"") + CELL_BYTES
        if size and size + more > BYTES_PER_CALL:
            yield mutations[start:at]
            start, size = at, 0
        size += more
    yield mutations[start:]
