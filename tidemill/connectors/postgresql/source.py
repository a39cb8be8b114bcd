"""The `postgresql` connector."""

from typing import Any

from pydantic import BaseModel, Field

from tidemill.connectors.postgresql.server import Server
from tidemill.connectors.postgresql.slot import Slot
from tidemill.connectors.postgresql.wal import WalFeed


class PostgreSql(Server):
    class Params(BaseModel, extra="allow"):
        """These, and any parameters of libpq, such as `sslmode`."""

        slot: bool = Field(True, description="Set it false if another tool captures the changes.")
        publication: str = Field(
            "", description="By default, tidemill_JOB or tidemill_JOB_UPSTREAM."
        )

    feed = WalFeed

    def prepare(self, will_follow: bool) -> dict[str, Any]:
        if will_follow and self.has_slot:
            Slot(self, self._state).make_sure()
        return super().prepare(will_follow)
