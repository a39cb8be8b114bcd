"""One log of changes. Positions in two of them cannot be compared."""

import zlib
from dataclasses import dataclass
from functools import cached_property

from tidemill.model.change import (
    AFTER_EVERY_RUN,
    NO_TAG,
    TAG,
    Position,
    describe_position,
    just_above,
    just_before,
    position_of,
    version,
)
from tidemill.model.schemas import SourceSchema


@dataclass(frozen=True)
class Upstream:
    name: str
    """Empty for the one that the top of the job file describes. Events come by that one."""
    kind: str
    """The job file's `versions`: `binlog`, `lsn` or `time`."""
    epoch: int
    format: str = "debezium"
    writers: tuple[int, ...] = ()

    @cached_property
    def tag(self) -> bytes:
        return (zlib.crc32(self.name.encode()) % 0xFFFF + 1).to_bytes(len(NO_TAG))

    @property
    def where(self) -> str:
        """Where in the job file its keys are set, for messages."""
        return f"on the upstream {self.name}" if self.name else "in the job"

    @property
    def failover_remedy(self) -> str:
        return f"`epoch: {self.epoch + 1}` {self.where}, and run `tidemill full`"

    def version(self, source: SourceSchema, at: Position, run: int = AFTER_EVERY_RUN) -> bytes:
        """In a source that has several upstreams, a version says which one it is from."""
        plain = version(self.epoch, at, run)
        if len(source.upstreams) == 1:
            return plain
        return plain[: TAG.start] + self.tag + plain[TAG.stop :]

    def correction(self, source: SourceSchema, at: Position, floor: bytes, run: int) -> bytes:
        """Return the version of rows that are taken from a snapshot without raising the floor.

        It lies just before the snapshot's position, so that a plain dump of the same one would win.
        At the floor's own position there is only one such version: that just above the floor.
        """
        if at > position_of(floor):
            return self.version(source, just_before(at), run)
        return just_above(floor)

    def floor_name(self, source: SourceSchema) -> str:
        """A source with several upstreams has a floor for each."""
        return source.name if len(source.upstreams) == 1 else f"{source.name}@{self.name}"

    def describe(self, position: Position) -> str:
        text = describe_position(position, self.kind)
        return f"{self.name} {text}" if self.name else text
