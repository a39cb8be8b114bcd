"""The `file` and `hdfs` connectors."""

from typing import ClassVar

from tidemill.connectors.files.tail import FileFeed
from tidemill.core.feed import Feed
from tidemill.core.source import Source


class Files(Source):
    feed: ClassVar[type[Feed] | None] = FileFeed
    can_poll = False

    def folder(self) -> str:
        return self.input.location


class Hdfs(Files):
    feed = None
