"""An LMDB folder, as one process has it open."""

import logging
import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import lmdb

from tidemill.model.errors import StoreError

T = TypeVar("T")
PATIENCE_S = 5
"""A write that waits this long for another process's says so."""
LEAST_FREE_BYTES = 1 << 20
PID_BYTES = 8

log = logging.getLogger("tidemill")


class Database:
    """LMDB lets a process open a folder only once, so the stores of one folder share this.

    LMDB has one writer at a time, and a writer that is suspended holds up all the others. So the
    folder is open only for reading until the first write, which keeps `status` and `get` working.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.users = 0
        self._env: Any = None
        self._tables: dict[str, Any] = {}
        # The map can grow only while this process has no transaction open.
        self._lock = threading.Lock()
        self._writer: mmap.mmap | None = None
        """The id of the last process to begin a write. Mapped once this one may write."""
        self._waiting_since: float | None = None
        self._closed = threading.Event()

    def run(self, table: str, action: Callable[[Any], T], *, write: bool, sets: bool) -> T | None:
        """Run an action on a cursor, in one transaction. Reading a missing table gives None."""
        with self._lock:
            try:
                if write and self._writer is None:
                    self._open_to_write()
                elif not self._env:
                    if not self._exists():
                        return None
                    self._open(readonly=True)
                return self._transact(table, action, write, sets)
            except lmdb.NotFoundError:
                return None
            except (lmdb.Error, OSError) as error:
                cause = self._cause(error)
                raise StoreError(f"cannot use the store in {self.folder}: {cause}") from error
            finally:
                self._waiting_since = None

    def close(self) -> None:
        with self._lock:
            if self._writer is not None:
                self._closed.set()
                self._writer.close()
                self._env.sync(True)
            if self._env:
                self._env.close()
            self._env, self._writer, self._tables = None, None, {}

    def _transact(self, table: str, action: Callable[[Any], T], write: bool, sets: bool) -> T:
        env = self._env
        while True:
            try:
                self._waiting_since = time.monotonic()
                if table not in self._tables:
                    # A write transaction that `open_db` began would keep the GIL as it waited.
                    with nullcontext() if self._writer is None else env.begin(write=True) as txn:
                        handle = env.open_db(table.encode(), txn, dupsort=sets, create=write)
                    self._tables[table] = handle
                with env.begin(self._tables[table], write=write) as txn, txn.cursor() as cursor:
                    self._waiting_since = None
                    if write and self._writer is not None:
                        self._writer[:] = os.getpid().to_bytes(PID_BYTES)
                    return action(cursor)
            except lmdb.MapFullError:
                env.set_mapsize(2 * env.info()["map_size"])
            except lmdb.MapResizedError:
                env.set_mapsize(0)  # adopt the size that another process chose

    def _exists(self) -> bool:
        """The file is empty for a moment while another process creates it."""
        data = self.folder / "data.mdb"
        return data.exists() and data.stat().st_size > 0

    def _open(self, readonly: bool) -> None:
        if self._env:
            self._env.close()
        self._env, self._tables = None, {}
        # Without metasync a power cut may undo the last commit, but leaves the store whole.
        self._env = lmdb.open(
            str(self.folder),
            map_size=64 << 20,
            max_dbs=512,
            max_readers=1024,
            metasync=False,
            readonly=readonly,
        )
        self._env.reader_check()  # a killed reader would pin old pages for ever

    def _open_to_write(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._open(readonly=False)
        with (self.folder / "writer.pid").open("a+b", buffering=0) as file:
            file.write(bytes(max(0, PID_BYTES - file.tell())))
            self._writer = mmap.mmap(file.fileno(), PID_BYTES)
        self._closed = threading.Event()
        threading.Thread(target=self._report_waits, args=[self._closed], daemon=True).start()

    def _report_waits(self, closed: threading.Event) -> None:
        reported = None
        while not closed.wait(1):
            since, writer = self._waiting_since, self._writer
            if since and since != reported and writer and time.monotonic() > since + PATIENCE_S:
                reported, pid = since, int.from_bytes(writer[:])
                log.warning(
                    "waiting for process %d, which is inside a write to the store in %s: if it is "
                    "suspended, resume it or kill it",
                    pid,
                    self.folder,
                )

    def _cause(self, error: Exception) -> str:
        """LMDB reports a write that was cut short as an I/O error."""
        if self.folder.is_dir() and shutil.disk_usage(self.folder).free < LEAST_FREE_BYTES:
            return "its disk is full. Free some space, and run the command again"
        if "Input/output error" in str(error):
            return "a write was cut short; is its disk, or a quota, full?"
        return str(error)
