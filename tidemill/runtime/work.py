"""A description of work that can be sent to another process."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from tidemill.jobfile.load import load_job
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job, Widening

Files = tuple[tuple[str, bytes], ...]
"""A job's files, by their paths in its folder, with the job file first."""


class Work(msgspec.Struct, frozen=True):
    """All that a `Session` needs to open the job and its store in another process."""

    job: str
    store: str
    tuning: dict[str, Any]
    attempt: str
    run: int = 0
    files: Files = ()
    """For machines that lack its folder."""
    stage: str = "stream"
    quiet_until: int = 0
    widening: Widening | None = None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def load_job(self) -> Job:
        return load_job(unpacked(self.files) if self.files else self.job).widened(self.widening)


def files_of(job: Job) -> Files:
    for path, written in job.files.items():
        if not path.exists() or path.stat().st_mtime_ns != written:
            raise TidemillError(f"{path} has changed since this command began: run it again")
    return tuple((str(path.relative_to(job.path.parent)), path.read_bytes()) for path in job.files)


@cache
def unpacked(files: Files) -> Path:
    """Return the job file, in a folder that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="tidemill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return unpack(files, folder)


def unpack(files: Files, folder: Path) -> Path:
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / files[0][0]
