"""Debezium follows each delete with a tombstone, and compaction leaves only that."""

import re

from tidemill.formats.message import Message

Partition = tuple[str, int]
DELETE = re.compile(rb'"(__)?op" ?: ?"d"|"__deleted" ?: ?"true"')


class Tombstones:
    """Holds each back until the next message, or the partition's end, gives it a position."""

    def __init__(self) -> None:
        self._last: dict[Partition, tuple[bytes | None, bytes]] = {}
        self._held: dict[Partition, list[Message]] = {}

    def is_alone(self, partition: Partition, key: bytes | None) -> bool:
        """Say if a tombstone with this key, coming next, would be all that tells of a delete."""
        last_key, data = self._last.get(partition, (None, b""))
        return bool(key) and not (key == last_key and DELETE.search(data))

    def take(self, partition: Partition, message: Message, key: bytes | None) -> list[Message]:
        """Return the messages that may now go on."""
        self._last[partition] = key, message.data
        if message.key:
            self._held.setdefault(partition, []).append(message)
            return []
        return [*self.release(partition), message] if message.data != b"null" else [message]

    def release(self, partition: Partition) -> list[Message]:
        return self._held.pop(partition, [])

    def held_at(self) -> dict[Partition, int]:
        """Return the offsets that must not be passed yet."""
        return {partition: held[0].offset for partition, held in self._held.items()}
