"""The tasks of a dump. Each yields between pages, where it may be stopped, and can be repeated."""

import hashlib
from collections.abc import Iterator
from itertools import islice

import msgspec

from tidemill.errors import InputError
from tidemill.formats.snapshot import Part, read_part
from tidemill.job.conf import Tuning
from tidemill.protocol.change import upsert
from tidemill.protocol.mirror import PREFIX_BYTES, newest
from tidemill.protocol.state import STAMP_BYTES
from tidemill.protocol.writer import Writer


class Task(msgspec.Struct, frozen=True, tag=True):
    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def name(self) -> str:
        return hashlib.sha256(self.encode().encode()).hexdigest()[:16]

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        raise NotImplementedError


class Load(Task, frozen=True):
    """Write a part of the snapshot to its mirror and child indexes, with no fan-out."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]
        generation, version = self.stamp[:2], self.stamp[2:]
        with read_part(source, self.part) as records:
            changes = (upsert(source, raw, version) for raw in records)
            while page := list(islice(changes, tuning.batch_records)):
                writer.mirror.write(page, generation)
                if writer.mirror.indexes[source.name]:
                    writer.mirror.index((c.source, c.key, {self.stamp: c.value}) for c in page)
                writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
                yield


class Compare(Task, frozen=True):
    """Find a record that lost to another with its key. Which one wins would be chance."""

    part: Part
    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state = writer.state
        source, start = (
            state.job.sources[self.part.source],
            writer.mirror.prefixes[self.part.source],
        )
        with read_part(source, self.part) as records:
            changes = (upsert(source, raw, b"") for raw in records)
            lost = None
            while not lost and (page := list(islice(changes, tuning.batch_records))):
                rows = state.store.get(state.table, {start + change.key for change in page})
                stored = (rows.get(start + c.key, {}).get(self.stamp, c.value) for c in page)
                lost = next(
                    (c for c, value in zip(page, stored, strict=True) if c.value != value), None
                )
                yield
        if lost:
            problem = f"two different rows have {source.key.describe(lost.key)}"
            raise InputError(f"{self.part.path}: {problem}; is the key of {source.name} right?")


class Range(Task, frozen=True):
    source: str
    start: bytes
    stop: bytes


class Count(Range, frozen=True):
    """Count what the snapshot would sweep away."""

    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state, counts = writer.state, writer.counts
        floor = state.view().floors[self.source]
        for page in state.store.pages(state.table, self.start, self.stop, tuning.page_rows):
            older = [cells for cells in page.values() if max(cells) < self.stamp]
            counts["counted"] += len(page)
            counts[f"kept:{self.source}"] += len(page) - len(older)
            counts[f"swept:{self.source}"] += sum(bool(newest(cells, floor)) for cells in older)
            counts[f"old:{self.source}"] += sum(min(cells) < self.stamp for cells in page.values())
            # Loading is blind, so it may have put a child under a parent that it has since left.
            newer = {row: cells for row, cells in page.items() if max(cells) > self.stamp}
            writer.mirror.index((self.source, row[PREFIX_BYTES:], newer[row]) for row in newer)
            yield


class Build(Range, frozen=True):
    """Build every root in the mirror, so that swept ones lose their rows."""

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        return writer.build_range(writer.state.job.chains[self.source], self.start, self.stop)


class Prune(Range, frozen=True):
    """Remove the cells below the floor, which nobody reads any more."""

    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state = writer.state
        for page in state.store.pages(state.table, self.start, self.stop, tuning.page_rows):
            old = {row: [n for n in page[row] if n[-STAMP_BYTES:] < self.stamp] for row in page}
            state.store.delete(state.table, {row: names for row, names in old.items() if names})
            writer.counts["pruned"] += sum(map(len, old.values()))
            yield


def decode_task(text: str) -> Task:
    task: Task = msgspec.json.decode(text, type=Load | Compare | Count | Build | Prune)
    return task
