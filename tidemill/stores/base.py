from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Self

from tidemill.model.errors import TidemillError

Cells = dict[bytes, bytes]
Sets = Mapping[bytes, Collection[bytes]]
MAX_TICKET_LAG_MS = 1000


class Store(ABC):
    """Sorted tables of rows of cells: what HBase offers, and no more.

    Every call is safe to repeat and to make from several threads and processes. A call returns
    once others can see its effect; a row of up to a megabyte is atomic, a batch is not. A table
    appears when it is first written. It holds sets or rows. A row is set by `put` and `delete`, or
    by `replace`.
    """

    location: str
    """What `open_store` takes to reach the same data from another process."""

    @abstractmethod
    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        """Return those of the rows that exist."""

    @abstractmethod
    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        """Return the first `limit` rows with start <= key < stop, in order."""

    @abstractmethod
    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        """Write these cells, and leave the others in their rows."""

    @abstractmethod
    def delete(self, table: str, rows: Sets) -> None:
        """Remove the named cells. Writing one again in the same millisecond may have no effect.

        In a row that is ever pruned, a cell is sure to go only if this process has read it.
        """

    @abstractmethod
    def replace(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        """Set whole rows, unless a higher ticket has set them. No cells means no row.

        A reader may briefly see the new cells beside old ones that are about to go.
        """

    @abstractmethod
    def ticket(self, table: str) -> int:
        """Return an even number, near the time in milliseconds, above all earlier ones.

        The counter may take the row `ticket` of the table.
        """

    @abstractmethod
    def add(self, table: str, sets: Sets) -> None:
        """Add members, none of them empty, to sets of any size."""

    @abstractmethod
    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        """Yield each set's key with its first `limit` members above `after`, if it has any."""

    def enter(self, table: str, sets: Sets, ticket: int) -> None:
        """As `add`, for a second kind of set, whose members have tickets and can be withdrawn.

        Only `entries` reads these. No member is the beginning of another.

        Override this and the next three together. Without them such sets only grow, which costs
        needless builds and never a wrong row.
        """
        self.add(table, sets)

    def entries(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        """As `members`, for sets that `enter` wrote."""
        return self.members(table, keys, limit, after)

    def withdraw(self, table: str, sets: Sets, ticket: int) -> None:  # noqa: B027
        """Remove these members, unless they were entered under this ticket or a higher one."""

    def sweep(self, table: str, prefix: bytes, ticket: int | None) -> None:  # noqa: B027
        """Withdraw every member of the sets with a prefix. Sets that `add` wrote take None."""

    def prune(self, table: str, rows: Sets) -> None:
        """As `delete`, for old versions in a row that may get many. `swap` never writes one."""
        self.delete(table, rows)

    def overwrite(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        """As `replace`, given every cell that the rows can have, so that none needs deleting."""
        self.replace(table, rows, ticket)

    def swap(self, table: str, key: bytes, name: bytes, old: bytes | None, new: bytes) -> bool:
        """Write one cell if it still holds `old`, or is missing if that is None. Say if it did.

        Override this with an atomic form, or two commands that race may both think that they won.
        """
        if is_same := self.get(table, [key]).get(key, {}).get(name) == old:
            self.put(table, {key: {name: new}})
        return is_same

    def set_keys(self, table: str) -> Iterator[bytes]:
        """Yield the key of each set. Override this unless `scan` gives sets as rows."""
        return (key for page in self.pages(table, size=100) for key in page)

    def drop(self, table: str, holds_sets: bool = False) -> None:
        """Remove a table that nobody is using, if it exists."""
        raise TidemillError(f"this kind of store cannot drop a table: remove {table} yourself")

    def last_ticket(self, table: str) -> int:
        """Return a number that no ticket so far is above, if possible without writing."""
        return self.ticket(table)

    def prepare(self, tables: Collection[str]) -> None:  # noqa: B027
        """Hear that these tables are about to be written, in case making each is slow."""

    def compact(self, table: str, before: int) -> None:  # noqa: B027
        """Forget which rows `replace` removed under older tickets, unless the store does itself."""

    def removed(self, table: str) -> Iterator[bytes]:
        """Yield the keys of the rows that `compact` has yet to forget."""
        return iter(())

    def probe(self) -> None:  # noqa: B027
        """Raise StoreError at once if the store is out of reach, where other calls would wait."""

    def close(self) -> None:  # noqa: B027
        """Release connections and files."""

    def pages(
        self, table: str, start: bytes = b"", stop: bytes | None = None, size: int = 1000
    ) -> Iterator[dict[bytes, Cells]]:
        """Scan a range. Nothing is held between pages, so the caller may take its time."""
        while page := self.scan(table, start, stop, size):
            start = max(page) + b"\0"
            last = len(page) < size
            yield page
            if last:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
