"""The tasks that replay an archive of events."""

from collections.abc import Callable, Iterator

from tidemill.connectors.files.parts import Part, place, read_part
from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.core.events import expiry
from tidemill.core.events.firing import Firing
from tidemill.core.writer import Writer
from tidemill.formats.json import encode_json
from tidemill.model.change import Change, event
from tidemill.model.errors import InputError
from tidemill.model.job import Job, Log
from tidemill.runtime.tasks.load import count_ignored, pages
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import TIMER_CELL, WINDOW
from tidemill.state.timers import Timers
from tidemill.state.values import RecordLetter


class Survey(Task, frozen=True, tag="Survey"):
    """Read a part of the archive for the guards, and write nothing."""

    part: Part
    horizon: int

    def run(self, writer: Writer) -> Iterator[None]:
        source, counts = writer.state.job.sources[self.part.source], writer.counts

        def reject(data: bytes, error: InputError) -> None:
            counts.update(["bad", f"surveyed:{source.name}"])
            if counts["bad"] > writer.context.letters.budget:
                raise error

        with read_part(source, self.part) as records:
            events = _events(writer.state.job, self.part, records, reject)
            for page in pages(events, writer.context.tuning.batch_records):
                counts[f"surveyed:{source.name}"] += len(page)
                times = (source.times(source.unpack(change.value))[0] for change in page)
                counts["too old"] += self.horizon and sum(time < self.horizon for time in times)
                yield


class Replay(Task, frozen=True, tag="Replay"):
    """Take in a part of the archive. It adds events, and never sweeps any away."""

    part: Part

    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]

        def reject(data: bytes, error: InputError) -> None:
            at = place(self.part, records)
            letter = RecordLetter(at, "decode", str(error), data, source.name, b"")
            writer.context.reject(letter, error)

        with read_part(source, self.part) as records:
            events = _events(writer.state.job, self.part, records, reject)
            for page in pages(events, writer.context.tuning.batch_records):
                writer.prune(writer.absorb(writer.admit(page)))  # the build pass comes later
                writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
                yield
            count_ignored(writer, source.name, records)


def _events(
    job: Job, part: Part, records: FileReader, reject: Callable[[bytes, InputError], None]
) -> Iterator[Change]:
    source, constants = job.sources[part.source], part.constants
    for raw in records:
        try:
            if isinstance(raw, Unreadable):
                raise raw.error
            yield event(source, raw | constants if constants else raw, job.epoch, part.path)
        except InputError as error:
            reject(raw.data if isinstance(raw, Unreadable) else encode_json(raw | constants), error)


class Redo(Task, frozen=True, tag="Redo"):
    """Set a timer for every period that a shard's logs still hold whole."""

    shard: int
    mends: bool = False
    """Also for every stored result, since one may have no events behind it."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, job, release = writer.state, writer.state.job, writer.state.view().release
        for node in job.nodes.values():
            if isinstance(node, Log) or self.mends:
                limits = release.horizons if isinstance(node, Log) else release.final
                ends, end = [], job.final_until(node, limits)
                stop = WINDOW.join(node.name, self.shard, 1 << 62)
                while rows := state.scan(WINDOW.join(node.name, self.shard, end + 1), stop, 20):
                    ends += [int.from_bytes(row[WINDOW.end]) for row in rows]
                    end = ends[-1]
                    yield
                cells = dict.fromkeys(ends, (TIMER_CELL.join(self.shard),))
                Timers(state, node.name).set(cells, writer.context.quiet_until)


class Fire(Task, frozen=True, tag="Fire"):
    """Work out a shard's windows and alerts, up to the time at which the dump began."""

    shard: int
    turn: int = 0

    def run(self, writer: Writer) -> Iterator[None]:
        yield from Firing(writer).fire(writer.context.quiet_until, [self.shard])
        writer.finish()


class Expire(Task, frozen=True, tag="Expire"):
    """Delete what lies below the horizons: in a range of a source's mirror, or in a table."""

    name: str
    start: bytes = b""
    stop: bytes = b""

    def run(self, writer: Writer) -> Iterator[None]:
        job = writer.state.job
        if self.start:
            yield from expiry.delete_events(writer, job.sources[self.name], self.start, self.stop)
        else:
            yield from expiry.delete_rows(writer, job.tables[self.name])
        writer.finish()
