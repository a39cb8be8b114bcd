"""The tasks that read a snapshot."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from tidemill.connectors.files.parts import Part
from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.core.meter import labelled
from tidemill.core.writer import Writer
from tidemill.formats.json import encode_json
from tidemill.model import history
from tidemill.model.change import SHARD, Change, from_shard, keyed, upsert
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_BATCH_BYTES, MAX_IGNORED
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.runtime.tasks.reading import DatabasePart, place, read_part
from tidemill.runtime.tasks.task import Task, note_twice
from tidemill.state.cells import fields_of, newest, tag_of
from tidemill.state.layout import STAMP
from tidemill.state.values import RecordLetter

MAX_PAGE_RECORDS = 25_000


class Load(Task, frozen=True, tag="Load"):
    """Write a part of the snapshot to its mirror and child indexes, with no fan-out."""

    part: Part | DatabasePart
    stamp: bytes
    checks_key_order: bool = False

    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]
        with read_part(writer.state, self.part) as records:
            pages = self._pages(writer, records)
            if self.checks_key_order:
                pages = _counting_span(pages, writer.counts, self._label(writer), self.name)
            yield from writer.mirror.load(source.name, pages, self.stamp)
            count_ignored(writer, source.name, records)

    def _pages(self, writer: Writer, records: FileReader) -> Iterator[dict[bytes, bytes]]:
        """Yield packed records by key. This is a dump's hottest loop, so it makes no `Change`."""
        source, constants = writer.state.job.sources[self.part.source], self.part.constants
        limit, left = min(writer.context.tuning.batch_records, MAX_PAGE_RECORDS), iter(records)
        shard = _shard(source, self.part)
        if isinstance(self.part, DatabasePart) and self.part.rows_s:  # so that it can be stopped
            limit = min(limit, int(self.part.rows_s) + 1)
        while True:
            page, read, size = dict[bytes, bytes](), 0, 0
            for raw in left:
                try:
                    if isinstance(raw, Unreadable):
                        raise raw.error
                    key, value = keyed(source, raw := raw | constants if constants else raw)
                    if source.options.history:
                        history.check(source, Change(source.name, key, b"", value, ""))
                    value = from_shard(value, shard) if shard else value
                except InputError as error:
                    if not (kept := self._reject(writer, records, raw, error)):
                        continue
                    key, value = kept
                page[key], read, size = value, read + 1, size + len(value)
                if read == limit or size > MAX_BATCH_BYTES:
                    break
            if not read:
                return
            writer.counts.update({"read": read, f"read:{self._label(writer)}": read})
            yield page

    def _reject(
        self, writer: Writer, records: FileReader, raw: Record | Unreadable, error: InputError
    ) -> tuple[bytes, bytes] | None:
        """Return the row that the mirror has for a bad record, or the sweep would take it."""
        state, name, version = writer.state, self.part.source, self.stamp[STAMP.version]
        label = self._label(writer)
        if not writer.context.letters.budget:
            raise error
        data, fields = (raw.data, {}) if isinstance(raw, Unreadable) else (encode_json(raw), raw)
        letter = RecordLetter(place(self.part, records), "decode", str(error), data, name, version)
        writer.context.reject(letter, error)
        try:
            key = state.job.sources[name].key.of(fields)
        except InputError:
            writer.counts.update([f"unread:{label}", f"keyless:{label}"])
            return None
        row = writer.mirror.prefixes[name] + key
        cells = state.row(row)
        floor = state.floors()[name]
        earlier = {
            stamp: cells[stamp]
            for stamp in cells
            if self.stamp[STAMP.generation] <= stamp < self.stamp
            and tag_of(stamp) == tag_of(self.stamp)
        }
        if value := cells.get(self.stamp) or newest(earlier, floor):
            return key, value
        writer.counts[f"unread:{label}"] += 1
        return None

    def _label(self, writer: Writer) -> str:
        job = writer.state.job
        return job.upstreams[self.part.upstream].floor_name(job.sources[self.part.source])


class Compare(Task, frozen=True, tag="Compare"):
    """Find a record that lost to another with its key. Which one wins would be chance."""

    part: Part | DatabasePart
    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state, source = writer.state, writer.state.job.sources[self.part.source]
        start, shard = writer.mirror.prefixes[source.name], _shard(source, self.part)

        def changes(records: FileReader) -> Iterator[Change]:
            for raw in records:
                with suppress(InputError):  # a dead letter by now
                    if isinstance(raw, dict):
                        yield upsert(source, raw | self.part.constants, b"")

        def has_lost(change: Change, stored: bytes | None) -> bool:
            if stored and isinstance(self.part, DatabasePart):  # whose row may have changed since
                if fields_of(stored).get(SHARD, shard) != shard:
                    note_twice(writer.counts, source.name, change.key)
                return False
            return stored not in (None, change.value)

        lost = []
        with read_part(state, self.part) as records:
            for page in pages(changes(records), writer.context.tuning.batch_records):
                rows = state.get({start + change.key for change in page})
                if lost := [
                    c for c in page if has_lost(c, rows.get(start + c.key, {}).get(self.stamp))
                ]:
                    break
                yield
        if lost:
            problem = f"two different rows have {source.key.describe(lost[0].key)}"
            raise InputError(f"{self.part.path}: {problem}; is the key of {source.name} right?")


def _counting_span(
    pages: Iterable[dict[bytes, bytes]], counts: Counter[str], label: str, task: str
) -> Iterator[dict[bytes, bytes]]:
    """If a part's keys rise throughout, tell the command the first and the last, and how many."""
    first, last, count, is_sorted = b"", b"", 0, True
    for page in pages:
        keys = list(page)
        is_sorted = is_sorted and last < keys[0] and keys == sorted(keys)
        first, last, count = first or keys[0], keys[-1], count + len(keys)
        yield page
    if count and is_sorted:
        counts[f"span:{label}:{first.hex()} {last.hex()} {task}"] = count


def has_each_key_once(counts: Counter[str], label: str) -> bool:
    """Say True if all parts were in order, and none overlaps. It takes their spans out."""
    spans = labelled(counts, f"span:{label}")
    for span in spans:
        del counts[f"span:{label}:{span}"]
    edges = sorted(span.split()[:2] for span in spans)
    is_apart = all(last < first for (_, last), (first, _) in pairwise(edges))
    return is_apart and sum(spans.values()) == counts[f"read:{label}"]


def _shard(source: SourceSchema, part: Part | DatabasePart) -> str:
    """A file's name need not be that of its table, so its rows name none."""
    return part.path if source.gathers_tables and isinstance(part, DatabasePart) else ""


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
