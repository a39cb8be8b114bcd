"""The tasks that fold, and those that mend what folds and windows over tables have gathered."""

from collections.abc import Iterator

from tidemill.core.members import member_output
from tidemill.core.writer import Writer
from tidemill.model.records import pack
from tidemill.runtime.tasks.mend import WIDE_ROWS, TableTask, in_time, keys_of, remove
from tidemill.runtime.tasks.task import Task
from tidemill.state.folds import Ledger
from tidemill.state.letters import DeadLetters
from tidemill.state.members import left_over, member_id
from tidemill.state.rows import RowCodec
from tidemill.state.values import RootLetter


class FoldKeys(Task, frozen=True, tag="FoldKeys"):
    """Fold the marked keys in one of so many parts, up to the time at which the dump began."""

    fold: str
    part: int
    parts: int
    propagates: bool = False
    """Otherwise the next layer has a pass of its own."""

    def run(self, writer: Writer) -> Iterator[None]:
        until = writer.context.quiet_until
        for folded in writer.fold_all(self.fold, until, self.part, self.parts):
            (writer.propagate if self.propagates else writer.prune)(folded)
            yield
        if self.propagates:
            writer.finish()


class ClearGathered(TableTask, frozen=True, tag="ClearGathered"):
    """Take out of a fold, or a window over a table, the members that no build has renewed."""

    chain: str

    def run(self, writer: Writer) -> Iterator[None]:
        state, output = writer.state, member_output(writer.state.job, self.table)
        assert output
        letters = (each for each in DeadLetters(state) if isinstance(each, RootLetter))
        failed = {member_id(each.key) for each in letters if each.source == self.chain}
        for page in state.pages(output.prefix, size=WIDE_ROWS):
            gone = {row: left_over(cells, self.since, failed) for row, cells in page.items()}
            with in_time(writer):
                output.store(writer.context, {row: gone[row] for row in gone if gone[row]}, {})
            yield


class SweepFold(TableTask, frozen=True, tag="SweepFold"):
    """Remove the rows of a fold that no checkpoint has."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, fold = writer.state, writer.state.job.folds[self.table]
        ledger, table, width = Ledger(state, fold), fold.table, len(fold.key.fields)
        for page in state.store.pages(table.name):
            keys = keys_of(RowCodec(table), page).items()
            owners = {row: pack(table.key.decode(key)[:width]) for row, key in keys if key}
            given = {row for row, key in owners.items() if ledger.last_given(key, row)[1]}
            remove(writer, table, page.keys() - given, self.since)
            yield
