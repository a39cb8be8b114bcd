"""The `mysql` connector."""

import logging
from typing import Any

from pydantic import BaseModel

from tidemill.connectors.mysql.binlog import BinlogFeed
from tidemill.connectors.mysql.foreign_keys import Cascading
from tidemill.connectors.mysql.server import Server

log = logging.getLogger("tidemill")


class MySql(Server):
    class Params(BaseModel, extra="allow"):
        """Any arguments of PyMySQL's connect."""

    feed = BinlogFeed

    def prepare(self, will_follow: bool) -> dict[str, Any]:
        for warning in Cascading(self, {}).warnings():
            log.warning("%s", warning)
        return super().prepare(will_follow)
