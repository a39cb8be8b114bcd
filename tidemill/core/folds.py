"""Fold each marked key again, from the checkpoint before its first mark to its last period.

It never stops early at a state that looks unchanged: that may be one which a racing writer is about
to replace. docs/concepts/protocol.md has the argument.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidemill.core.activity import Call
from tidemill.core.context import Context
from tidemill.core.lease import LEASE_ATTEMPTS, Lease
from tidemill.core.members import set_timers
from tidemill.core.meter import micros_since
from tidemill.core.pending import Pending
from tidemill.core.runner import blamed
from tidemill.model.errors import FoldError, InputError, TidemillError
from tidemill.model.folds import Fold, Member
from tidemill.model.limits import MAX_RECORD_BYTES
from tidemill.model.records import Record, pack
from tidemill.model.schemas import Table
from tidemill.model.times import END_OF_TIME, time_text
from tidemill.state.claims import claim, claim_late
from tidemill.state.folds import BLOCK_PERIODS, Head, KeyPeriod, Ledger
from tidemill.state.layout import CHECKPOINT
from tidemill.state.members import outdated
from tidemill.state.rows import RowCodec
from tidemill.state.values import Checkpoint, FoldLetter
from tidemill.stores import Cells

ROUND_BYTES, MOST_PERIODS = 8 << 20, 4000
"""What one round reads and writes, so that neither memory nor a lease depends on the history."""


Write = Callable[[Table, Mapping[bytes, Cells], int], Pending]


class Stretch(NamedTuple):
    """The periods of one key that one round folds."""

    changed_at: int
    """The time from which its state may differ from what was stored."""
    before: Checkpoint
    start: int
    periods: list[int]
    rest: int | None
    """Where the periods begin that are left for a later round, if there are any."""


class FoldRunner:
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

    def run(self, keys: list[bytes], write: Write) -> Iterator[Pending]:
        """Yield after each round. The caller must prune its garbage, or the marks never go."""
        size = self._context.tuning.page_rows
        for left in (keys[at : at + size] for at in range(0, len(keys), size)):
            lapses = 0
            # Read before the ticket: every later ticket is then sure to see these marks' events.
            while left and (seen := self._marked(left)):
                lease = Lease(self._context)
                if self._fold.name in self._state.view().release.unready:
                    return  # it lacks events, until the dump that gathers them folds every key
                pending, left = self._round(seen, lease, write)
                if (lapses := lapses + 1 if lease.is_over else 0) == LEASE_ATTEMPTS:
                    raise TidemillError(
                        f"{self._fold.name} keeps outlasting its ticket: raise lease_s"
                    )
                yield pending

    def run_all(self, write: Write, part: int = 0, parts: int = 1) -> Iterator[Pending]:
        """As `run`, for every marked key in one of so many parts."""
        for heads in Ledger(self._state, self._fold).scan_heads(part, parts):
            yield from self.run([key for key in heads if heads[key].marks], write)

    def advance(
        self, before: Checkpoint, key: bytes, start: int, events: Sequence[Member]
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

    def _marked(self, keys: Collection[bytes]) -> dict[bytes, Head]:
        heads = self._ledger.heads(keys).items()
        return {key: head for key, head in heads if head.marks and head.first_marked < self._stop}

    def _round(
        self, seen: Mapping[bytes, Head], lease: Lease, write: Write
    ) -> tuple[Pending, list[bytes]]:
        """Fold some periods under one ticket. Also returns the keys that need another round."""
        ledger, fold, ticket = self._ledger, self._fold, lease.ticket
        # The marks are read again, since others may have come before our ticket.
        stretches = self._plan(self._marked(seen))
        members = ledger.members(
            (key, at) for key, each in stretches.items() for at in each.periods
        )
        made = self._fold_all(stretches, members, ticket)
        claims = {ledger.checkpoint_row(*period): pack(each) for period, each in made.items()}
        rest = {key: each.rest for key, each in stretches.items() if each.rest is not None}
        left = [key for key in rest if rest[key] < self._stop]
        changed = {key: each.changed_at for key, each in stretches.items()}

        def fold_again() -> None:
            claim_late(self._state, claims, ticket)
            ledger.mark(changed)
            left.extend(changed.keys() - left)

        with lease.redo_if_lapsed(fold_again):
            ledger.note_given((row, at) for (_, at), each in made.items() for row in each.rows)
            given_up, garbage = claim(self._state, claims, ticket, _rows_of)
            ledger.mark(rest)
            set_timers(self._context, fold, ((key, rest[key]) for key in rest.keys() - left))
            pending = write(fold.table, self._rows(made, given_up, stretches), ticket)

        oldest = ticket - self._context.tuning.lease_ms
        replaced = {
            ledger.events_row(*at): outdated(cells, oldest) for at, cells in members.items()
        }
        garbage |= {row: names for row, names in replaced.items() if names}
        pending.garbage.append(garbage | {ledger.head_row(key): seen[key].marks for key in changed})
        if fold.total:  # for the roots that have read it as of some time
            pending.keys[fold.name, None] = dict.fromkeys(changed, "")
            pending.times[fold.name, None] = changed
        self._make_room(len(made), [claims, *members.values()])
        return pending, left

    def _make_room(self, periods: int, cells: Sequence[Cells]) -> None:
        """Size the next round by the bytes that this one's periods took."""
        size = sum(sum(map(len, each.values())) for each in cells)
        self._room = min(4 * self._room, MOST_PERIODS, 1 + periods * ROUND_BYTES // (size + 1))

    def _fold_all(
        self, stretches: Mapping[bytes, Stretch], members: Mapping[KeyPeriod, Cells], ticket: int
    ) -> dict[KeyPeriod, Checkpoint]:
        made, ended = {}, {}
        for key, stretch in stretches.items():
            checkpoint = stretch.before
            for start in stretch.periods:
                events = self._ledger.events(members[key, start])
                made[key, start] = checkpoint = self.advance(checkpoint, key, start, events)
            ended[key] = checkpoint
        self._report(ended, ticket)
        return made

    def _plan(self, heads: Mapping[bytes, Head]) -> dict[bytes, Stretch]:
        ledger, stretches = self._ledger, {}
        marked = {key: self._fold.periods.start(head.first_marked) for key, head in heads.items()}
        resumed = {key: found for (key, _), found in ledger.resume(marked.items()).items()}
        following = ledger.following({key: start for key, (_, start) in resumed.items()})
        share = min(max(2, self._room // max(1, len(heads))), BLOCK_PERIODS)
        for key, (before, start) in resumed.items():
            periods, rest = following[key]
            taken = [each for each in periods[:share] if each < self._stop]
            rest = periods[len(taken)] if periods[len(taken) :] else rest
            changed_at = start if start < marked[key] else heads[key].first_marked
            stretches[key] = Stretch(changed_at, before, start, taken, rest)
        return stretches

    def _rows(
        self,
        made: Mapping[KeyPeriod, Checkpoint],
        given_up: Mapping[bytes, set[bytes]],
        stretches: Mapping[bytes, Stretch],
    ) -> dict[bytes, Cells]:
        """Each row is as the latest period that gives it has it. With no cells, it is to go."""
        ledger, rows, gone = self._ledger, dict[bytes, Cells](), dict[bytes, bytes]()
        for (key, start), checkpoint in made.items():
            withdrawn = given_up.get(ledger.checkpoint_row(key, start), set())
            rows |= {row: cells for row, cells in checkpoint.rows.items() if row not in withdrawn}
            gone |= dict.fromkeys(withdrawn, key)
        # A row that a later round will come to, as a model's, must not go back in time meanwhile.
        ahead = {(key, each.rest) for key, each in stretches.items() if each.rest is not None}
        last = ledger.previous([(key, self._stop) for key, _ in ahead])
        ahead |= {(key, start) for (key, _), start in last.items()} - made.keys()
        later = {row for each in ledger.checkpoints(ahead).values() for row in each.rows}
        for row in gone.keys() - rows.keys() - later:
            _, rows[row] = ledger.last_given(key := gone[row], row, stretches[key].start)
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
