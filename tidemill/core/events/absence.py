"""A rule on absence, as its chain sees it: each root that still lacks its follower gets a timer."""

import zlib
from collections import defaultdict

from tidemill.core.context import Context
from tidemill.core.output import Output, Staged
from tidemill.model.records import Record
from tidemill.model.schemas import END
from tidemill.model.times import now_ms
from tidemill.state.layout import TIMER_CELL
from tidemill.state.state import View
from tidemill.state.timers import Timers


class AbsenceOutput(Output):
    def _add(self, root: bytes, record: Record) -> None:
        self.owned[root][self._rows.key(root)] = record

    def stage(self, context: Context, ticket: int, view: View) -> Staged:
        """Only a timer writes an alert. Any build takes back one that no longer holds."""
        rows, now = self._vacant(), now_ms()
        timers: dict[int, list[bytes]] = defaultdict(list)
        for root, owned in self.owned.items():
            for row, record in owned.items():
                cell = TIMER_CELL.join(zlib.crc32(root) % context.job.shards, root)
                timers[due(record[END])].append(cell)
                if record[END] > now:
                    rows[row] = {}
        Timers(context.state, self.table.name).set(timers, context.quiet_until)
        return Staged(rows, ticket, {})


def due(end: int) -> int:
    """The next whole second: an event at the very end of the wait still counts."""
    return end // 1000 * 1000 + 1000
