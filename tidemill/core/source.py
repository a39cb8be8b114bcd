"""The contract of every input. docs/how-to/connectors.md shows how to write one."""

import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

from pydantic import BaseModel

from tidemill import plugins
from tidemill.core.feed import Batch, Feed, Input
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import expand
from tidemill.state.state import State


class Source:
    """One kind of input, found by the scheme of its URL in the entry points `tidemill.sources`.

    It may give a snapshot, changes or both. For `full`, define `snapshot` and `rows`. For a job's
    `poll`, `rows` is enough. For `stream`, set `feed`.
    """

    Params: ClassVar[type[BaseModel] | None] = None
    """The options of the profile's section that has this connector's name."""
    feed: ClassVar[type[Feed] | None] = None
    can_poll = True
    """Set False if `rows` cannot serve a `poll`. Such a URL is then handed to SQLAlchemy."""

    def __init__(self, input: Input, state: State) -> None:
        self.input, self._state = input, state

    @cached_property
    def params(self) -> Any:
        return expand(self.input.settings)

    def folder(self) -> str | None:
        """Return the snapshot's folder, if it is one already. Other snapshots are copied to one."""
        return None

    def snapshot(self) -> AbstractContextManager[str | int]:
        """Give the position of the first change that `rows` may lack within the block."""
        raise InputError(f"{self.input.name} gives no snapshot: name a folder or a database")

    def rows(self, source: SourceSchema, cursor: Any = None) -> Iterable[Mapping[str, Any]]:
        """Yield the rows of the table `source.upstream`. A poll may give a cursor."""
        raise InputError("this kind of input cannot be polled")


def source_class(location: str) -> tuple[str, type[Source]]:
    """Return the name and the class of the connector that reads a URL or a path."""
    scheme, is_url, _ = location.partition("://")
    name = scheme if is_url else "file"
    if name in plugins.installed("feed"):
        return name, type(name, (Source,), {"feed": plugins.load("feed", name)})
    return name, plugins.load("source", name)


def feed_class(input: Input) -> type[Feed]:
    if not (feed := source_class(input.location)[1].feed if input.location else _NoFeed):
        raise InputError(f"{input.name} gives no changes: use it with `tidemill full`")
    return feed


class _NoFeed(Feed):
    """For a job whose sources are all polled."""

    def partitions(self) -> list[str]:
        return []

    def read(self, limit: int) -> Batch | None:
        time.sleep(0.1)
        return None if self.input.until_idle else Batch([])
