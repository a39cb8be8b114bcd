"""The tasks that read a snapshot's files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from tidemill.dump.task import Task
from tidemill.errors import InputError
from tidemill.formats.parts import Part, place, read_part
from tidemill.formats.reader import Reader, Unreadable
from tidemill.job.conf import Tuning
from tidemill.limits import MAX_BATCH_BYTES, MAX_IGNORED
from tidemill.protocol.change import Change, upsert
from tidemill.protocol.letters import RecordLetter
from tidemill.protocol.mirror import newest
from tidemill.protocol.writer import Writer

MAX_PAGE_RECORDS = 25_000
to_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


class Load(Task, frozen=True):
    """Write a part of the snapshot to its mirror and child indexes, with no fan-out."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]

        def values(page: list[Change]) -> dict[bytes, bytes]:
            writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
            return {change.key: change.value for change in page}

        with read_part(source, self.part) as records:
            read = pages(self._changes(writer, records), tuning.batch_records)
            yield from writer.mirror.load(source.name, map(values, read), self.stamp)
            writer.counts.update(
                f"ignored:{source.name}.{name}" for name in sorted(records.ignored)[:MAX_IGNORED]
            )

    def _changes(self, writer: Writer, records: Reader) -> Iterator[Change]:
        source, constants = writer.state.job.sources[self.part.source], self.part.constants
        version = self.stamp[2:]
        for raw in records:
            if isinstance(raw, Unreadable):
                yield from self._reject(writer, records, raw, {})
                continue
            try:
                yield upsert(source, raw := raw | constants if constants else raw, version)
            except InputError as error:
                if not writer.letters.budget:
                    raise
                yield from self._reject(writer, records, Unreadable(error, to_json(raw)), raw)

    def _reject(
        self, writer: Writer, records: Reader, bad: Unreadable, raw: dict[str, Any]
    ) -> Iterator[Change]:
        """Yield the row that the mirror has for a bad record, or the sweep would take it."""
        state, name, version = writer.state, self.part.source, self.stamp[2:]
        letter = RecordLetter(
            place(self.part, records), "decode", str(bad.error), bad.data, name, version
        )
        writer.letters.add(letter, bad.error)
        writer.counts["rejected"] += 1
        try:
            key = state.job.sources[name].key.of(raw)
        except InputError:
            writer.counts.update([f"unread:{name}", f"keyless:{name}"])
            return
        row = writer.mirror.prefixes[name] + key
        cells = state.store.get(state.table, [row]).get(row, {})
        floor = state.floors()[name]
        earlier = {stamp: cells[stamp] for stamp in cells if self.stamp[:2] <= stamp < self.stamp}
        if value := cells.get(self.stamp) or newest(earlier, floor):
            yield Change(name, key, version, value, "")
        else:
            writer.counts[f"unread:{name}"] += 1


class Compare(Task, frozen=True):
    """Find a record that lost to another with its key. Which one wins would be chance."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state, source = writer.state, writer.state.job.sources[self.part.source]
        start, lost = writer.mirror.prefixes[source.name], []

        def changes(records: Reader) -> Iterator[Change]:
            for raw in records:
                with suppress(InputError):  # a dead letter by now
                    if isinstance(raw, dict):
                        yield upsert(source, raw | self.part.constants, b"")

        with read_part(source, self.part) as records:
            for page in pages(changes(records), tuning.batch_records):
                rows = state.store.get(state.table, {start + change.key for change in page})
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
