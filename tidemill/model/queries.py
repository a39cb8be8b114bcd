"""What a query's function sees of the job's tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tidemill.model.records import Record


class Tables:
    """It reads the rows as they are now. A key's values may be given as text."""

    def __init__(self, read: Callable[[str, Sequence[Sequence[Any]]], list[Record | None]]) -> None:
        self._read = read

    def get(self, table: str, *key: Any) -> Record | None:
        return self._read(table, [key])[0]

    def get_many(self, table: str, keys: Iterable[Any]) -> list[Record | None]:
        """Read them in one call. A key of several fields is a tuple."""
        return self._read(table, [key if isinstance(key, tuple) else (key,) for key in keys])
