"""The tasks that replay an archive of events."""

from collections.abc import Iterator

from tidemill.dump.load import pages, to_json
from tidemill.dump.task import Task
from tidemill.errors import InputError
from tidemill.events import expiry
from tidemill.events.clock import Clock
from tidemill.events.intake import node_row
from tidemill.events.timers import Timers
from tidemill.formats.parts import Part, place, read_part
from tidemill.formats.reader import Reader, Unreadable
from tidemill.job.conf import Tuning
from tidemill.job.model import Log
from tidemill.limits import MAX_IGNORED
from tidemill.protocol.change import Change, collapse, event
from tidemill.protocol.letters import RecordLetter
from tidemill.protocol.writer import Writer


class Replay(Task, frozen=True):
    """Take in a part of the archive. It adds events, and never sweeps any away."""

    part: Part

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        source = writer.state.job.sources[self.part.source]
        with read_part(source, self.part) as records:
            for page in pages(self._events(writer, records), tuning.batch_records):
                writer.pass_on(collapse(writer.admit(page)))
                writer.counts.update({"read": len(page), f"read:{source.name}": len(page)})
                yield
            names = sorted(records.ignored)[:MAX_IGNORED]
            writer.counts.update(f"ignored:{source.name}.{name}" for name in names)

    def _events(self, writer: Writer, records: Reader) -> Iterator[Change]:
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
                data = raw.data if isinstance(raw, Unreadable) else to_json(raw | constants)
                at = place(self.part, records)
                writer.letters.add(
                    RecordLetter(at, "decode", str(error), data, source.name, b""), error
                )
                writer.counts.update(["rejected", f"unread:{source.name}"])


class Redo(Task, frozen=True):
    """Set a timer for every period that a shard's logs still hold whole."""

    shard: int

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state, horizons = writer.state, writer.state.view().horizons
        for log in state.job.nodes.values():
            if isinstance(log, Log):
                ends, end = [], horizons.get(log.source.name, 0)
                stop = node_row(log.name, self.shard, 1 << 62)
                while rows := state.store.scan(
                    state.table, node_row(log.name, self.shard, end + 1), stop, 20
                ):
                    ends += [int.from_bytes(row[7:15]) for row in rows]
                    end = ends[-1]
                    yield
                cells = dict.fromkeys(ends, (bytes([self.shard]),))
                Timers(state, log.name).set(cells, writer.quiet_until)


class Fire(Task, frozen=True):
    """Work out a shard's windows and alerts, up to the time at which the dump began."""

    shard: int

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        yield from Clock(writer).fire(writer.quiet_until, [self.shard])
        writer.finish()


class Expire(Task, frozen=True):
    """Delete what lies below the horizons: in a range of a source's mirror, or in a table."""

    name: str
    start: bytes = b""
    stop: bytes = b""

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        job = writer.state.job
        if self.start:
            yield from expiry.delete_events(writer, job.sources[self.name], self.start, self.stop)
        else:
            yield from expiry.delete_rows(writer, job.tables[self.name])
        writer.finish()
