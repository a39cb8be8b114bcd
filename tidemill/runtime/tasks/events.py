"""The tasks that replay an archive of events."""

from collections.abc import Iterator

from tidemill.connectors.files.parts import Part, place, read_part
from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.core.events import expiry
from tidemill.core.events.firing import Firing
from tidemill.core.writer import Writer
from tidemill.formats.json import encode_json
from tidemill.model.change import Change, event
from tidemill.model.errors import InputError
from tidemill.model.job import Log
from tidemill.runtime.tasks.load import count_ignored, pages
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import TIMER_CELL, WINDOW
from tidemill.state.timers import Timers
from tidemill.state.values import RecordLetter


class Replay(Task, frozen=True, tag="Replay"):
    """Take in a part of the archive. It adds events, and never sweeps any away."""

    part: Part

    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]
        with read_part(source, self.part) as records:
            for page in pages(self._events(writer, records), writer.context.tuning.batch_records):
                writer.prune(writer.absorb(writer.admit(page)))  # the build pass comes later
                writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
                yield
            count_ignored(writer, source.name, records)

    def _events(self, writer: Writer, records: FileReader) -> Iterator[Change]:
        job, constants = writer.state.job, self.part.constants
        source = job.sources[self.part.source]
        for raw in records:
            try:
                if isinstance(raw, Unreadable):
                    raise raw.error
                yield event(
                    source, raw | constants if constants else raw, job.epoch, self.part.path
                )
            except InputError as error:
                data = raw.data if isinstance(raw, Unreadable) else encode_json(raw | constants)
                at = place(self.part, records)
                writer.context.reject(
                    RecordLetter(at, "decode", str(error), data, source.name, b""), error
                )
                writer.counts[f"unread:{source.name}"] += 1


class Redo(Task, frozen=True, tag="Redo"):
    """Set a timer for every period that a shard's logs still hold whole."""

    shard: int

    def run(self, writer: Writer) -> Iterator[None]:
        state, horizons = writer.state, writer.state.view().horizons
        for log in state.job.nodes.values():
            if isinstance(log, Log):
                ends, end = [], horizons.get(log.source.name, 0)
                stop = WINDOW.join(log.name, self.shard, 1 << 62)
                while rows := state.scan(WINDOW.join(log.name, self.shard, end + 1), stop, 20):
                    ends += [int.from_bytes(row[WINDOW.end]) for row in rows]
                    end = ends[-1]
                    yield
                cells = dict.fromkeys(ends, (TIMER_CELL.join(self.shard),))
                Timers(state, log.name).set(cells, writer.context.quiet_until)


class Fire(Task, frozen=True, tag="Fire"):
    """Work out a shard's windows and alerts, up to the time at which the dump began."""

    shard: int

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
