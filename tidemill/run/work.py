"""A description of work that can be sent to another process."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from tidemill.job import load_job
from tidemill.job.model import Job


class Work(msgspec.Struct, frozen=True):
    job: str
    store: str
    tuning: dict[str, Any]
    attempt: str
    run: int = 0
    files: tuple[tuple[str, bytes], ...] = ()
    """The job's files, the job file first, for machines that lack its folder."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def load_job(self) -> Job:
        return load_job(_unpacked(self.files) if self.files else self.job)


@cache
def _unpacked(files: tuple[tuple[str, bytes], ...]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tidemill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / files[0][0]
