"""Hadoop Streaming through mrjob: a map-only job for each pass."""

import gzip
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from pydantic import Field

from tidemill import TidemillError
from tidemill.connectors.files.paths import Entry, is_url
from tidemill.connectors.files.webhdfs import CONF_DIR, hdfs, without_tokens
from tidemill.model.settings import Tuning, expand
from tidemill.model.spec import Options
from tidemill.runtime import environment
from tidemill.runtime.container import Container
from tidemill.runtime.work import Work

from . import credentials, mapper

log = logging.getLogger("tidemill")


class Hadoop(Container):
    class Params(Options):
        scratch: str | None = Field(
            None, description="hdfs://HOST:PORT/FOLDER, for uploads to YARN."
        )
        home: str | None = Field(None, description="Hadoop's folder; by default HADOOP_HOME.")
        python: str = Field(environment.PYTHON, description="The nodes' Python.")
        maps: int = Field(200, gt=0, description="Most map tasks in one job.")
        properties: dict[str, str | int | bool] = Field({}, description="Hadoop properties.")

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(expand(params))
        self._scratch = (self.params["scratch"] or "").rstrip("/")
        self._extras = ["hadoop"]
        self._archive = ""
        self._removals = ExitStack()
        home = Path(self.params["home"] or os.environ.get("HADOOP_HOME", "/")).expanduser()
        for folder in (home / "etc/hadoop", home / "conf") if self._scratch else ():
            if (folder / "hdfs-site.xml").is_file():
                os.environ.setdefault(CONF_DIR, str(folder))

    @property
    def is_remote(self) -> bool:
        return bool(self._scratch)

    def share(self, files: Sequence[Entry], name: str) -> dict[str, str]:
        self._extras += environment.extras_for(files)
        local = [file.path for file in files if self.is_remote and not is_url(file.path)]
        folder = f"{self._scratch}/snapshots/{name}"
        copies = {path: self._upload(path, f"{folder}/{n}") for n, path in enumerate(local)}
        if copies:
            system, path = hdfs(folder)
            self._removals.callback(system.rm, path, recursive=True)
        return copies

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory(prefix="tidemill-") as name:
            folder = Path(name)
            (folder / "work.json").write_text(work.encode(), encoding="utf-8")
            inputs = self._write_tasks(folder, work, tasks)
            command = [sys.executable, "-m", mapper.__name__, "--no-conf", "--no-bootstrap-mrjob"]
            command += ["--work", "work.json", "--local-tmp-dir", name, "--no-cat-output", *inputs]
            command += self._on_yarn(work, len(tasks)) if self.is_remote else ["--runner", "local"]
            # A session of its own keeps Ctrl-C from the tasks, which finish their batch first.
            with subprocess.Popen(
                command, cwd=folder, stdout=PIPE, stderr=STDOUT, text=True, start_new_session=True
            ) as process:
                last_lines = deque[str](maxlen=30)
                for line in process.stdout or ():
                    last_lines.append(line.rstrip())
                    if submitted := re.search(r"Submitted application (\w+)", line):
                        log.warning("%s: running on YARN as %s", work.stage, submitted[1])
        if process.returncode:
            raise TidemillError("\n".join(["mrjob failed:", *last_lines]))

    def close(self) -> None:
        self._removals.close()

    def _write_tasks(self, folder: Path, work: Work, tasks: Sequence[str]) -> list[str]:
        lines = [f"{task}\n".encode() for task in tasks]
        if self.is_remote:
            (folder / "tasks").write_bytes(b"".join(lines))
            return ["tasks"]
        # mrjob's local mode starts Python twice for each core, or once for each compressed file.
        cores = Tuning(**work.tuning).cores
        shares = {f"tasks{n}.gz": lines[n::cores] for n in range(min(cores, len(lines)))}
        for name, share in shares.items():
            (folder / name).write_bytes(gzip.compress(b"".join(share)))
        return list(shares)

    def _on_yarn(self, work: Work, tasks: int) -> list[str]:
        job = work.load_job()
        logs_in = environment.logs_in(work.store) or bool(hdfs(self._scratch)[0].session.auth)
        if not self._archive:
            packed = environment.pack(job, work.store, self._extras + ["kerberos"] * logs_in)
            self._archive = self._upload(str(packed), f"{self._scratch}/envs/{packed.name}")
        properties = {
            "mapreduce.job.name": f"tidemill {job.name}: {work.stage}",
            "mapreduce.input.lineinputformat.linespermap": math.ceil(tasks / self.params["maps"]),
            "mapreduce.job.cache.archives": f"{self._archive}#{environment.FOLDER}",
            "stream.map.input.ignoreKey": True,
            **self.params["properties"],
        }
        if logs_in:
            properties["mapreduce.job.credentials.binary"] = credentials.write()
        options = [
            "--runner",
            "hadoop",
            "--hadoop-tmp-dir",
            f"{self._scratch}/jobs",
            "--no-read-logs",
        ]
        options += ["--python-bin", self.params["python"], "--cleanup", "ALL"]
        options += ["--cmdenv", f"PYTHONPATH={environment.FOLDER}"]
        options += [f"--jobconf={name}={value}" for name, value in properties.items()]
        if self.params["home"]:
            home = Path(self.params["home"]).expanduser()
            if not (jar := min(map(str, home.rglob("hadoop-streaming*.jar")), key=len, default="")):
                raise TidemillError(f"{home} holds no Hadoop Streaming jar; is hadoop.home right?")
            options += [
                "--hadoop-bin",
                str(home / "bin/hadoop"),
                "--hadoop-streaming-jar",
                jar,
            ]
        return options

    def _upload(self, local: str, url: str) -> str:
        """A file appears under its name only when it is whole, so one that is there can stay."""
        system, path = hdfs(url)
        try:
            if not system.exists(path):
                system.put_file(local, partial := f"{path}.{uuid.uuid4().hex}")
                system.mv(partial, path)
        except OSError as error:
            raise TidemillError(
                f"cannot write to {self._scratch}: {without_tokens(error)}"
            ) from None
        return url
