"""Each of the console's actions is a `tidemill` command, in a process of its own.

So it does just what the command does, is in the history, and can neither crash nor block the
server. It outlives the server too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tidemill.model.errors import InputError, TakenOver
from tidemill.model.times import now_ms
from tidemill.operations.history import VIA
from tidemill.operations.serve.guard import CONTROL_VARIABLE, VARIABLE
from tidemill.operations.serve.service import Service
from tidemill.runtime.profile import Profile
from tidemill.runtime.threads import in_background
from tidemill.runtime.work import Files, unpack

KEPT, MOST_AT_ONCE, TAIL_BYTES = 20, 8, 4000

Process = subprocess.Popen[bytes]


class Run(msgspec.Struct):
    id: int
    title: str
    log: str
    started: int
    ended: int = 0
    exit_code: int | None = None
    output: str = ""
    """The end of its log."""
    plan: Any = None


class Runs:
    def __init__(self, service: Service, profile: Profile, location: str) -> None:
        self._service, self._lock = service, threading.Lock()
        self.named = profile.conf.runs(service.state.job.name)
        self._site = [f"--store={location}", *[f"--conf={profile.file}"] * bool(profile.file)]
        self._runs: list[Run] = []
        self._processes: dict[int, Process] = {}
        self._count = 0

    def start(
        self,
        title: str,
        command: Sequence[str],
        arguments: Sequence[str] = (),
        files: Files = (),
        input: bytes | None = None,
        ends: Collection[str] = (),
    ) -> Run:
        """Run a command on these files, or else on the job's folder.

        `command` has its name and options. `input` becomes a file, and its last argument.
        Afterwards the earlier runs with a title in `ends` get SIGTERM: one that was still starting
        would not have seen a request to stop.
        """
        self._service.reach()
        if any("\0" in text for text in (*command, *arguments)):
            raise InputError("a command cannot take a NUL character")
        with self._lock:
            unfinished = [run.title for run in self._runs if not run.ended]
            if title in unfinished or len(unfinished) >= MOST_AT_ONCE + len(self.named):
                raise TakenOver(f"still running: {title if title in unfinished else 'too much'}")
            folder = Path(tempfile.mkdtemp(prefix="tidemill-run-"))
            job = unpack(files, folder / "job") if files else self._service.place
            if input is not None:
                (file := folder / "input.jsonl").write_bytes(input)
                arguments = [*arguments, str(file)]
            # After `--`, a user's text is never taken for an option.
            process = _spawn([*command, *self._site, "--", str(job), *arguments], folder)
            self._count += 1
            self._runs.insert(0, run := Run(self._count, title, str(folder / "log"), now_ms()))
            self._forget([each for each in self._runs[KEPT:] if each.ended])
            self._processes[run.id] = process
            others = [self._processes[each.id] for each in self._runs if each.title in ends]
        in_background(lambda: _await(run, process, others))
        return run

    def listed(self) -> list[Run]:
        """The latest comes first."""
        for run in (runs := list(self._runs)):
            if not run.ended:
                run.output = _tail(run)
        return runs

    def close(self) -> None:
        self._forget([run for run in self._runs if run.ended])

    def _forget(self, runs: list[Run]) -> None:
        for run in runs:
            self._runs.remove(run)
            del self._processes[run.id]
            shutil.rmtree(Path(run.log).parent, ignore_errors=True)


def _spawn(words: list[str], folder: Path) -> Process:
    ours = {name: v for name, v in os.environ.items() if name not in (VARIABLE, CONTROL_VARIABLE)}
    with (folder / "log").open("wb") as log, (folder / "printed").open("wb") as printed:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "tidemill", *words],
            stdin=subprocess.DEVNULL,
            stdout=printed if "--json" in words[: words.index("--")] else log,
            stderr=log,
            env=ours | {VIA: "the console"},
            start_new_session=True,
        )


def _await(run: Run, process: Process, to_end: list[Process]) -> None:
    code = process.wait()
    for each in to_end:
        each.terminate()
    with suppress(OSError, IndexError, msgspec.DecodeError):  # only a plan that ended has one
        lines = Path(run.log).with_name("printed").read_bytes().splitlines()
        run.plan = msgspec.json.decode(lines[-1], type=dict).get("plan")
    run.output, run.exit_code, run.ended = _tail(run), code, now_ms()


def _tail(run: Run) -> str:
    with suppress(OSError), Path(run.log).open("rb") as log:
        start = log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
        return "\N{HORIZONTAL ELLIPSIS}" * bool(start) + log.read().decode(errors="replace").strip()
    return ""
