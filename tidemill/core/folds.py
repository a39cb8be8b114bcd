"""Fold each marked key again, from the checkpoint before its first mark to its last period.

It never stops early at a state that looks unchanged: that may be one which a racing writer is about
to replace. docs/protocol.md has the argument.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tidemill.core.activity import Call
from tidemill.core.context import Context
from tidemill.core.lease import Lease
from tidemill.core.members import set_timers
from tidemill.core.meter import micros_since
from tidemill.core.pending import Pending
from tidemill.core.runner import blamed
from tidemill.model.errors import FoldError, InputError
from tidemill.model.folds import Event, Fold
from tidemill.model.limits import MAX_RECORD_BYTES
from tidemill.model.records import Record, pack
from tidemill.model.times import END_OF_TIME, time_text
from tidemill.state.claims import claim, claim_late
from tidemill.state.folds import Head, Ledger, Period
from tidemill.state.layout import CHECKPOINT
from tidemill.state.members import outdated
from tidemill.state.rows import RowCodec
from tidemill.state.values import Checkpoint, FoldLetter
from tidemill.stores import Cells

ROUND_BYTES, MOST_PERIODS = 8 << 20, 4000
"""What one round reads and writes, so that neither memory nor a lease depends on the history."""


class Round(NamedTuple):
    """Some periods that were folded under one ticket. Their checkpoints are stored."""

    rows: dict[bytes, Cells]
    """To be written. One with no cells is to be removed."""
    since: dict[bytes, int]
    """By key, the time from which its state may have changed."""
    pending: Pending
    """Its garbage is the marks and old checkpoints, which a retry would need to find its work."""
    left: list[bytes]
    """The keys with more periods to go, which have a new mark."""
    claims: dict[bytes, bytes]


class Folder:
    """Works off one fold's marks, in rounds. With `until`, it leaves the periods due after that."""

    def __init__(self, context: Context, fold: Fold, until: int = END_OF_TIME) -> None:
        self._context, self._state, self._fold = context, context.state, fold
        self._ledger, self._codec = Ledger(context.state, fold), RowCodec(fold.table)
        chain = context.job.chains[fold.table.chain]
        self._call, self._label = Call(chain, chain.steps[0]), chain.label(chain.steps[0])
        is_all = fold.wait is None or until >= END_OF_TIME
        self._stop = END_OF_TIME if is_all else fold.periods.start(until - (fold.wait or 0))
        """The start of the first period that is not due."""
        self._room = 16
        """How many periods the next round may have."""

    def marked(self, keys: Collection[bytes]) -> dict[bytes, Head]:
        """Read these before a round's ticket. Only then does each later ticket see their events."""
        heads = self._ledger.heads(keys).items()
        return {key: head for key, head in heads if head.marks and head.first_marked < self._stop}

    def round(self, seen: Mapping[bytes, Head], lease: Lease) -> Round:
        ledger, periods = self._ledger, self._fold.periods
        since = {key: head.first_marked for key, head in self.marked(seen).items()}
        resumed = ledger.resume([(key, periods.start(at)) for key, at in since.items()])
        starts = {key: start for (key, _), (_, start) in resumed.items()}
        since |= {key: starts[key] for key, asked in resumed if starts[key] < asked}
        planned, rest = self._plan(starts)
        members = ledger.members((key, start) for key in planned for start in planned[key])
        made: dict[Period, Checkpoint] = {}
        ended = {}
        for (key, _), (checkpoint, _) in resumed.items():
            for start in planned[key]:
                events = ledger.events(members[key, start])
                made[key, start] = checkpoint = self.advance(checkpoint, key, start, events)
            ended[key] = checkpoint
        self._report(ended, lease.ticket)

        claims = {ledger.checkpoint_row(*at): pack(each) for at, each in made.items()}
        ledger.note_given((row, start) for (_, start), each in made.items() for row in each.rows)
        given_up, garbage = claim(self._state, claims, lease.ticket, _rows_of)
        left = [key for key, start in rest.items() if start < self._stop]
        rows = self._rows(made, given_up, starts, left)
        ledger.mark(rest)
        set_timers(self._context, self._fold, (at for at in rest.items() if at[1] >= self._stop))

        oldest = lease.ticket - self._context.tuning.lease_ms
        for at, cells in members.items():
            if names := outdated(cells, oldest):
                garbage[ledger.events_row(*at)] = names
        garbage |= {ledger.head_row(key): seen[key].marks for key in since}
        size = sum(sum(map(len, each.values())) for each in (claims, *members.values()))
        self._room = min(4 * self._room, MOST_PERIODS, 1 + len(made) * ROUND_BYTES // (size + 1))
        pending, kind = Pending(garbage=[garbage]), (self._fold.name, None)
        if self._fold.total:  # as of some time, it leaves out the events of that very time
            pending.keys[kind] = dict.fromkeys(since, "")
            pending.times[kind] = {key: time + 1 for key, time in since.items()}
        return Round(rows, since, pending, left, claims)

    def redo(self, late: Round, ticket: int) -> None:
        """After writing too late, have the next round look at all that this one touched."""
        claim_late(self._state, late.claims, ticket)
        self._ledger.mark(late.since)
        late.left[:] = late.since

    def advance(
        self, before: Checkpoint, key: bytes, start: int, events: Sequence[Event]
    ) -> Checkpoint:
        """Return the checkpoint after one period. A failure is kept in it, and in all after it."""
        fold, logic = self._fold, self._ledger.logic
        if before.error or not events:
            return Checkpoint(logic, before.state, {}, before.error, before.failed_at)
        context, started = self._context, time.perf_counter_ns()
        values = dict(zip(fold.key.fields, fold.key.decode(key), strict=True))
        context.activity.call = self._call
        try:
            state, records = fold.advance(before.state, values, events)
            rows = dict(self._row(key, record) for record in records)
            if len(state) + len(pack(rows)) > MAX_RECORD_BYTES:
                raise InputError(
                    f"its state and rows are over the limit of {MAX_RECORD_BYTES >> 20} MiB"
                )
            return Checkpoint(logic, state, rows)
        except (Exception, SystemExit) as error:
            context.counts[f"step errors:{self._label}"] += 1
            return Checkpoint(logic, error=self._problem(key, start, error), failed_at=start)
        finally:
            context.activity.call = None
            context.counts[f"step micros:{self._label}"] += micros_since(started)
            context.counts["folded"] += len(events)

    def _plan(self, starts: Mapping[bytes, int]) -> tuple[dict[bytes, list[int]], dict[bytes, int]]:
        """Return the periods of each key for this round, and where any others begin."""
        planned, rest, share = {}, {}, max(2, self._room // max(1, len(starts)))
        for key, (found, more) in self._ledger.following(starts).items():
            planned[key] = taken = [start for start in found[:share] if start < self._stop]
            if (start := found[len(taken)] if found[len(taken) :] else more) is not None:
                rest[key] = start
        return planned, rest

    def _rows(
        self,
        made: Mapping[Period, Checkpoint],
        given_up: Mapping[bytes, set[bytes]],
        starts: Mapping[bytes, int],
        left: Collection[bytes],
    ) -> dict[bytes, Cells]:
        """Each row is as the latest period that gives it has it."""
        ledger, rows, gone = self._ledger, dict[bytes, Cells](), dict[bytes, bytes]()
        for (key, start), checkpoint in made.items():
            withdrawn = given_up.get(ledger.checkpoint_row(key, start), set())
            rows |= {row: cells for row, cells in checkpoint.rows.items() if row not in withdrawn}
            gone |= dict.fromkeys(withdrawn, key)
        # A row that the last period has, as a model's, must not go back in time meanwhile.
        last = ledger.previous([(key, self._stop) for key in left])
        ahead = ledger.checkpoints({(key, start) for (key, _), start in last.items()} - made.keys())
        later = {row for checkpoint in ahead.values() for row in checkpoint.rows}
        for row in gone.keys() - rows.keys() - later:
            rows[row] = ledger.last_given(gone[row], row, starts[gone[row]])
        return {row: cells for row, cells in rows.items() if row not in later}

    def _row(self, key: bytes, record: Record) -> tuple[bytes, Cells]:
        if not isinstance(record, dict):
            raise InputError(f"a row is a dict, not {type(record).__name__}")
        table, by = self._fold.table, self._fold.key
        record = dict(zip(by.fields, by.decode(key), strict=True)) | record
        if by.of(record) != key:
            raise InputError(f"it gave a row of another key, {by.describe(by.of(record))}")
        return self._codec.key(table.key.of(record)), self._codec.cells(record)

    def _problem(self, key: bytes, start: int, error: BaseException) -> str:
        fold, what = self._fold, blamed(error, self._fold.use)
        named = f" on {fold.key.describe(key)}" if fold.key.fields else ""
        return f"fold {fold.name} failed{named}, in the period from {time_text(start)}: {what}"

    def _report(self, ended: Mapping[bytes, Checkpoint], ticket: int) -> None:
        """With no budget this raises, before anything is written, and the marks stay."""
        context, name = self._context, self._fold.name
        for key, each in ended.items():
            if each.error:
                letter = FoldLetter("", name, each.error, name, key, ticket, each.failed_at)
                context.reject(letter, FoldError(each.error))
        context.letters.clear_rows(name, [key for key in ended if not ended[key].error], ticket)


def _rows_of(value: bytes) -> Collection[bytes]:
    return CHECKPOINT.cell.decode(value).rows
