"""A piece of a pass, as text that any engine can carry."""

import hashlib
from collections.abc import Iterator

import msgspec

from tidemill.job.conf import Tuning
from tidemill.protocol.writer import Writer


class Task(msgspec.Struct, frozen=True, tag=True):
    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def name(self) -> str:
        return hashlib.sha256(self.encode().encode()).hexdigest()[:16]

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        """Yield between pages, where the task may be stopped. It must be safe to repeat."""
        raise NotImplementedError
