"""A piece of a pass, as text that any engine can carry."""

import hashlib
from collections import Counter
from collections.abc import Iterator

import msgspec

from tidemill.core.writer import Writer

MOST_NOTED = 100


def note_twice(counts: Counter[str], source: str, key: bytes) -> None:
    """Tell the command of a key that was seen on two shards. It may only have been moving."""
    counts["seen twice"] += 1
    if counts["seen twice"] <= MOST_NOTED:
        counts[f"twice:{source}:{key.hex()}"] = 1


class Task(msgspec.Struct, frozen=True):
    """Its text names it in the store, so each kind has a fixed tag, and a dump can resume.

    Only its writer's counts travel back from an engine. So a task that has a finding for its
    command counts `KIND:FINDING`, which `meter.labelled` reads.
    """

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def name(self) -> str:
        return hashlib.sha256(self.encode().encode()).hexdigest()[:16]

    def run(self, writer: Writer) -> Iterator[None]:
        """Yield between pages, where the task may be stopped. It must be safe to repeat."""
        raise NotImplementedError
