"""Hadoop Streaming through mrjob: a map-only job for each pass."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tidemill import TidemillError
from tidemill.run.container import Container
from tidemill.run.work import Work

from . import mapper


class Hadoop(Container):
    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory(prefix="tidemill-") as name:
            folder = Path(name)
            (folder / "work.json").write_text(work.encode(), encoding="utf-8")
            (folder / "tasks").write_text("".join(f"{task}\n" for task in tasks), encoding="utf-8")
            command = [sys.executable, "-m", mapper.__name__, "--no-conf", "--work", "work.json"]
            command += [
                "--runner",
                "local",
                "--no-bootstrap-mrjob",
                "--local-tmp-dir",
                name,
                "tasks",
            ]
            # A session of its own keeps Ctrl-C from the tasks, which finish their batch first.
            result = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, start_new_session=True
            )
        if result.returncode:
            raise TidemillError("\n".join(["mrjob failed:", *result.stderr.splitlines()[-20:]]))
