"""A row for each alert, in a table of the job's own store."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from tidemill.core.sink import Sink, Update
from tidemill.formats.alerts import columns


class StoreTable(Sink):
    takes_rows = False

    def write(self, updates: Sequence[Update]) -> None:
        for each in updates:
            cells = {name.encode(): str(v).encode() for name, v in columns(each.record).items()}
            self._state.store.put(urlsplit(self.url).netloc, {each.id: cells})
