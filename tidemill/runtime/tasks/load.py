"""The tasks that read a snapshot's files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from tidemill.connectors.files.parts import Part, place, read_part
from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.core.writer import Writer
from tidemill.formats.json import encode_json
from tidemill.model.change import Change, upsert
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_BATCH_BYTES, MAX_IGNORED
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import STAMP
from tidemill.state.mirror import newest
from tidemill.state.values import RecordLetter

MAX_PAGE_RECORDS = 25_000


class Load(Task, frozen=True, tag="Load"):
    """Write a part of the snapshot to its mirror and child indexes, with no fan-out."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]

        def values(page: list[Change]) -> dict[bytes, bytes]:
            writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
            return {change.key: change.value for change in page}

        with read_part(source, self.part) as records:
            read = pages(self._changes(writer, records), writer.context.tuning.batch_records)
            yield from writer.mirror.load(source.name, map(values, read), self.stamp)
            count_ignored(writer, source.name, records)

    def _changes(self, writer: Writer, records: FileReader) -> Iterator[Change]:
        source, constants = writer.state.job.sources[self.part.source], self.part.constants
        version = self.stamp[STAMP.version]
        for raw in records:
            if isinstance(raw, Unreadable):
                yield from self._reject(writer, records, raw, {})
                continue
            try:
                yield upsert(source, raw := raw | constants if constants else raw, version)
            except InputError as error:
                if not writer.context.letters.budget:
                    raise
                yield from self._reject(writer, records, Unreadable(error, encode_json(raw)), raw)

    def _reject(
        self, writer: Writer, records: FileReader, bad: Unreadable, raw: dict[str, Any]
    ) -> Iterator[Change]:
        """Yield the row that the mirror has for a bad record, or the sweep would take it."""
        state, name, version = writer.state, self.part.source, self.stamp[STAMP.version]
        letter = RecordLetter(
            place(self.part, records), "decode", str(bad.error), bad.data, name, version
        )
        writer.context.reject(letter, bad.error)
        try:
            key = state.job.sources[name].key.of(raw)
        except InputError:
            writer.counts.update([f"unread:{name}", f"keyless:{name}"])
            return
        row = writer.mirror.prefixes[name] + key
        cells = state.row(row)
        floor = state.floors()[name]
        earlier = {
            stamp: cells[stamp]
            for stamp in cells
            if self.stamp[STAMP.generation] <= stamp < self.stamp
        }
        if value := cells.get(self.stamp) or newest(earlier, floor):
            yield Change(name, key, version, value, "")
        else:
            writer.counts[f"unread:{name}"] += 1


class Compare(Task, frozen=True, tag="Compare"):
    """Find a record that lost to another with its key. Which one wins would be chance."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state, source = writer.state, writer.state.job.sources[self.part.source]
        start, lost = writer.mirror.prefixes[source.name], []

        def changes(records: FileReader) -> Iterator[Change]:
            for raw in records:
                with suppress(InputError):  # a dead letter by now
                    if isinstance(raw, dict):
                        yield upsert(source, raw | self.part.constants, b"")

        with read_part(source, self.part) as records:
            for page in pages(changes(records), writer.context.tuning.batch_records):
                rows = state.get({start + change.key for change in page})
                lost = [
                    c
                    for c in page
                    if rows.get(start + c.key, {}).get(self.stamp, c.value) != c.value
                ]
                if lost:
                    break
                yield
        if lost:
            problem = f"two different rows have {source.key.describe(lost[0].key)}"
            raise InputError(f"{self.part.path}: {problem}; is the key of {source.name} right?")


def pages(changes: Iterable[Change], limit: int) -> Iterator[list[Change]]:
    page, size, limit = [], 0, min(limit, MAX_PAGE_RECORDS)
    for change in changes:
        page.append(change)
        size += len(change.value)
        if len(page) == limit or size > MAX_BATCH_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def count_ignored(writer: Writer, source: str, records: FileReader) -> None:
    writer.counts.update(f"ignored:{source}.{n}" for n in sorted(records.ignored)[:MAX_IGNORED])
