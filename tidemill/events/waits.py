"""A rule on absence, as its chain sees it: each root that still lacks its follower gets a timer."""

import zlib
from collections import defaultdict

from tidemill.events.timers import Timers
from tidemill.job.variables import END
from tidemill.protocol.output import Output, Sink
from tidemill.protocol.state import View
from tidemill.schema import Record
from tidemill.times import now_ms


class Waits(Output):
    def _add(self, root: bytes, record: Record) -> None:
        self.owned[root][self._rows.key(root)] = record

    def write(self, sink: Sink, ticket: int, view: View) -> None:
        """Only a timer writes an alert. Any build takes back one that no longer holds."""
        rows, now = self._vacant(), now_ms()
        timers: dict[int, list[bytes]] = defaultdict(list)
        for root, owned in self.owned.items():
            for row, record in owned.items():
                shard = bytes([zlib.crc32(root) % sink.state.job.shards])
                timers[due(record[END])].append(shard + root)
                if record[END] > now:
                    rows[row] = {}
        sink.write_rows(self.table, rows, ticket)
        Timers(sink.state, self.table.name).set(timers, sink.quiet_until)


def due(end: int) -> int:
    """The next whole second: an event at the very end of the wait still counts."""
    return end // 1000 * 1000 + 1000
