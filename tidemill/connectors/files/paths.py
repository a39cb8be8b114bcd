"""Files on this machine or on HDFS, which is reached through WebHDFS."""

import io
import shutil
from pathlib import Path
from typing import IO, NamedTuple, cast

from tidemill.connectors.files.webhdfs import hdfs


class Entry(NamedTuple):
    path: str
    is_folder: bool
    size: int
    modified: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def is_url(path: str) -> bool:
    return "://" in path


def entries(folder: str) -> list[Entry]:
    if not is_url(folder):
        found = ((path, path.stat()) for path in Path(folder).iterdir())
        return sorted(Entry(str(p), p.is_dir(), s.st_size, s.st_mtime_ns) for p, s in found)
    system, path = hdfs(folder)
    return sorted(
        Entry(
            f"{folder}/{e['pathSuffix']}",
            e["type"] == "directory",
            e["size"],
            e["modificationTime"],
        )
        for e in system.ls(path, detail=True)
    )


def open_file(path: str) -> IO[bytes]:
    if not is_url(path):
        return Path(path).open("rb")
    system, path = hdfs(path)
    return io.BufferedReader(system.open(path, cache_type="none"), 4 << 20)


def create_file(path: str) -> IO[bytes]:
    if not is_url(path):
        return Path(path).open("wb")
    system, path = hdfs(path)
    return cast(IO[bytes], system.open(path, "wb"))


def make_folder(path: str) -> None:
    if is_url(path):
        system, path = hdfs(path)
        system.mkdir(path)
    else:
        Path(path).mkdir(parents=True)


def remove(path: str) -> None:
    """A file, or a folder with all that it holds."""
    if is_url(path):
        system, path = hdfs(path)
        system.rm(path, recursive=True)
    elif Path(path).is_dir():
        shutil.rmtree(path)
    else:
        Path(path).unlink()


def rename(old: str, new: str) -> None:
    """In one step. Nothing but an empty folder may stand in the way."""
    if not is_url(old):
        Path(old).rename(new)
        return
    (system, old), new = hdfs(old), hdfs(new)[1]
    if system.exists(new):  # HDFS would move it inside
        system.rm(new, recursive=False)
    system.mv(old, new)
    if system.exists(old):  # HDFS only answers false
        raise OSError(f"HDFS did not rename {old}")
