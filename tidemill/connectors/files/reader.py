"""What every reader of a snapshot file offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tidemill.formats.lines import folded
from tidemill.model.errors import InputError, unknown


class Unreadable(NamedTuple):
    """Stands for one record. The file can be read on after it."""

    error: InputError
    data: bytes


class FileReader(ABC):
    ignored: frozenset[str] = frozenset()
    """The file's columns that the source does not declare."""
    aliases: Mapping[str, str] = {}
    """Those of the source."""

    @abstractmethod
    def __iter__(self) -> Iterator[dict[str, Any] | Unreadable]: ...

    @abstractmethod
    def line(self) -> int:
        """Return the number of the line, or row, at which the last record began; 0 if unknown."""

    def _match(self, fields: Iterable[str], header: list[str]) -> dict[str, int]:
        """Return the number of each field's column, whatever its letter case."""
        header = self._unaliased(header)
        names, columns = list(map(folded, header)), {}
        for field in fields:
            exact = header.count(field) == 1
            if not exact and names.count(folded(field)) > 1:
                raise InputError(f"two columns are named {field!r}")
            if folded(field) not in names:
                raise InputError(unknown("column", field, set(header) - set(fields) or header))
            columns[field] = header.index(field) if exact else names.index(folded(field))
        used = set(columns.values())
        self.ignored = frozenset(name for n, name in enumerate(header) if name and n not in used)
        return columns

    def _unaliased(self, header: list[str]) -> list[str]:
        return [self.aliases.get(folded(name), name) for name in header]
