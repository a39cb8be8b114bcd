"""Follow a file of changes, or every file in a folder, as they grow."""

import glob
import hashlib
import logging
import os
import time
import zlib
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from tidemill.core.feed import Batch, Feed
from tidemill.formats.json import read_json
from tidemill.formats.lines import stems
from tidemill.formats.message import Message
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_BATCH_BYTES, MAX_RECORD_BYTES
from tidemill.model.times import now_ms
from tidemill.state.layout import FILE_POSITION, PATH
from tidemill.state.values import FilePosition

IDLE_S = 0.02
CHECKED_BYTES = 1024
ROTATION_MS = 10_000
"""How long a followed file may be missing before that counts as trouble."""

log = logging.getLogger("tidemill")


class Tail:
    def __init__(self, path: Path, position: FilePosition) -> None:
        self.path = path
        self.position = position
        self.unfinished = False
        self._origin = *stems(path.name), path.parent.name
        self._file: IO[bytes] | None = None
        self._drained: tuple[int, int, int] | None = None

    def read(self, limit: int) -> list[Message]:
        """Return the next whole lines."""
        # An open file is read to its end first, even if another has taken its name.
        if self._file and (lines := self._lines(self._file, limit)):
            return lines
        try:
            status = self.path.stat()
            seen = status.st_ino, status.st_size, status.st_mtime_ns
            lines = [] if seen == self._drained else self._reopen(limit, status.st_size)
        except FileNotFoundError:
            return []
        self._drained = None if lines else seen
        return lines

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _reopen(self, limit: int, size: int) -> list[Message]:
        if not self._is_ours(self.path):
            if not (self._file and self._fits(self._file)):
                self._open_rotated()
            if self._file and (lines := self._lines(self._file, limit)):
                return lines
            if not size:  # the writer may not have moved on yet
                return []
            self.position = FilePosition(
                earlier_lines=self.position.earlier_lines + self.position.lines
            )
        self.close()
        self._file = self.path.open("rb")
        return self._lines(self._file, limit)

    def _open_rotated(self) -> None:
        """Rotation renames or copies a file, so its last lines may lie beside it."""
        self.close()
        beside = self.path.parent.glob(f"{glob.escape(self.path.stem)}*")
        if rotated := next((p for p in beside if p.is_file() and self._is_ours(p)), None):
            self._file = rotated.open("rb")
        else:
            log.warning(
                "%s was replaced after line %d: starting again", self.path, self.position.lines
            )

    def _is_ours(self, path: Path) -> bool:
        with path.open("rb") as file:
            return self._fits(file)

    def _fits(self, file: IO[bytes]) -> bool:
        return _check(file, self.position.offset) == self.position.check

    def _lines(self, file: IO[bytes], limit: int) -> list[Message]:
        if not self._fits(file):
            return []
        file.seek(0, os.SEEK_END)  # drops what was buffered
        file.seek(self.position.offset)
        offset, lines, _, earlier, in_long_line = msgspec.structs.astuple(self.position)
        messages, name = list[Message](), str(self.path)
        self.unfinished = False
        while len(messages) < limit and offset < self.position.offset + MAX_BATCH_BYTES:
            line = file.readline(MAX_RECORD_BYTES + 1)
            ended, too_long = line.endswith(b"\n"), len(line) > MAX_RECORD_BYTES
            if not (ended or too_long or in_long_line or _is_whole(line)):
                self.unfinished = bool(line)
                break
            # The start of a line past the limit stands for it, and a blank for each further piece.
            place = f"{name}:{lines + 1}"
            if line:
                data, number = b"" if in_long_line else line, earlier + lines + 1
                messages.append(Message(data, place, number, self._origin, 0, name))
            offset, lines = offset + len(line), lines + ended
            in_long_line = not ended and (too_long or in_long_line)
            if not ended:  # a writer may end the line between two reads
                break
        self.position = FilePosition(offset, lines, _check(file, offset), earlier, in_long_line)
        return messages


def _check(file: IO[bytes], offset: int) -> int:
    size = min(offset, CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), size, offset - size))


def _is_whole(line: bytes) -> bool:
    try:
        return isinstance(read_json(line), dict)
    except InputError:
        return False


class FileFeed(Feed):
    def open(self) -> None:
        self._path = Path(self.input.location)
        if not self._path.exists():
            raise InputError(f"{self._path}: no such file or folder")
        self._tails: dict[Path, Tail] = {}
        self._listed: list[Tail] = []
        self._seen = now_ms()

    def progress(self) -> dict[str, int]:
        return {"": min((self._times.get(str(t.path), 0) for t in self._listed), default=0)}

    def position(self, partition: str) -> str:
        return ", ".join(f"{tail.path.name}:{tail.position.lines}" for tail in self._listed[-5:])

    def read(self, limit: int) -> Batch | None:
        try:
            now, self._listed = now_ms(), self._list()
            self._seen = now if self._path.exists() else self._seen
            self.trouble = f"{self._path} has gone" if now > self._seen + ROTATION_MS else ""
            for tail in self._listed:
                if lines := tail.read(limit):
                    messages = [each for each in lines if each.data.strip(b" \t\r\n\xef\xbb\xbf")]
                    return self.batch(messages, partial(self._commit, tail.path, tail.position))
                self._times[str(tail.path)] = now
                if tail.path != self._path:
                    tail.close()  # a folder may hold more files than a process may keep open
        except OSError as error:
            raise InputError(str(error)) from None
        if not self.input.until_idle:
            time.sleep(IDLE_S)
            return Batch([])
        for tail in self._tails.values():
            if tail.unfinished:
                log.warning(
                    "%s:%d is unfinished, and waits for the next run",
                    tail.path,
                    tail.position.lines + 1,
                )
        return None

    def close(self) -> None:
        for tail in self._tails.values():
            tail.close()

    def _list(self) -> list[Tail]:
        paths = [self._path]
        if self._path.is_dir():
            events = {source.upstream.lower() for source in self._state.job.events.values()}
            inner = (p for p in self._path.iterdir() if p.name.lower() in events and p.is_dir())
            found = (path for folder in (self._path, *inner) for path in folder.iterdir())
            paths = sorted(path for path in found if path.name[0] not in "._" and path.is_file())
        if new := {self._row(path): path for path in paths if path not in self._tails}:
            stored = self._state.get(new)
            for row, path in new.items():
                position = FILE_POSITION.cell.of(stored.get(row, {}))
                self._tails[path] = Tail(path, position or FilePosition())
        return [self._tails[path] for path in paths]

    def _row(self, path: Path) -> bytes:
        return FILE_POSITION.join(self._reader_id, hashlib.sha256(bytes(path)).hexdigest()[:32])

    def _commit(self, path: Path, position: FilePosition) -> None:
        cells = {PATH: bytes(path), FILE_POSITION.cell.name: FILE_POSITION.cell.encode(position)}
        self._state.put({self._row(path): cells})
