"""Parquet, a range of row groups at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

from tidemill.connectors.files.reader import FileReader
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ModuleNotFoundError:
    raise InputError(
        "Parquet needs pyarrow: run pip install '.[parquet]' in Tidemill's folder"
    ) from None


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(file, coerce_int96_timestamp_unit="us", buffer_size=1 << 20)
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise InputError(f"this is not Parquet, or is cut short: {error}") from None


def row_groups(file: IO[bytes], size: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of row groups that hold about this many bytes each."""
    with opened(file) as parquet:
        start, held, count = 0, 0, parquet.num_row_groups
        for number in range(count):
            held += parquet.metadata.row_group(number).total_byte_size
            if held >= size or number == count - 1:
                yield start, number + 1
                start, held = number + 1, 0


class Parquet(FileReader):
    def __init__(
        self,
        file: IO[bytes],
        source: SourceSchema,
        fields: Collection[str],
        start: int,
        stop: int | None,
    ) -> None:
        self._file, self._source, self._fields = file, source, fields
        self._groups = slice(start, stop)
        self._row = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with opened(self._file) as parquet:
            header = parquet.schema_arrow.names
            names = {field: header[n] for field, n in self._match(self._fields, header).items()}
            groups = list(range(parquet.num_row_groups))
            self._row = sum(
                parquet.metadata.row_group(n).num_rows for n in groups[: self._groups.start]
            )
            for batch in parquet.iter_batches(1000, groups[self._groups], list(names.values())):
                columns = [self._values(field, batch.column(name)) for field, name in names.items()]
                for values in zip(*columns, strict=True):
                    self._row += 1
                    yield dict(zip(names, values, strict=True))

    def line(self) -> int:
        return self._row

    def _values(self, field: str, column: Any) -> Any:
        kind = column.type
        if pa.types.is_timestamp(kind):
            column = column.cast(pa.timestamp("us"), safe=False)  # Python has no nanoseconds
        elif pa.types.is_float32(kind):
            column = column.cast(pa.string()).cast(pa.float64())  # 1.1, not 1.100000023
        elif pa.types.is_binary(kind) and self._source.types[field].python is not bytes:
            column = column.cast(pa.string())  # Hive and Impala do not mark text as such
        return column.to_pylist(maps_as_pydicts="strict")
