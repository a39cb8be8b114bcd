"""Spark: a job for each pass, with a partition for each task."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from pydantic import Field
from pyspark import SparkConf, SparkContext

from tidemill import TidemillError
from tidemill.connectors.files.paths import Entry, is_url
from tidemill.model.settings import expand
from tidemill.model.spec import Options
from tidemill.runtime import environment
from tidemill.runtime.container import Container
from tidemill.runtime.session import Session
from tidemill.runtime.work import Work

LOCAL = {"spark.ui.enabled": False, "spark.driver.host": "127.0.0.1"}
QUIET = {"spark.ui.showConsoleProgress": False, "spark.log.level": "OFF"}


class Spark(Container):
    class Params(Options):
        master: str | None = Field(None, description="By default spark-submit's, or local[*].")
        python: str = Field(environment.PYTHON, description="The nodes' Python.")
        conf: dict[str, str | int | bool] = Field({}, description="Spark properties.")

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(expand(params))
        home = os.environ.get("JAVA_HOME")
        if not shutil.which("java", path=home and f"{home}/bin"):
            raise TidemillError("Spark needs Java 17 or later: install it, or set JAVA_HOME")
        self._extras: list[str] = []
        self._shipped = False
        self._stack = ExitStack()

    @property
    def is_remote(self) -> bool:
        return not str(self._context.master).startswith("local")

    def share(self, files: Sequence[Entry], name: str) -> dict[str, str]:
        self._extras += environment.extras_for(files)
        local = [file.path for file in files if self.is_remote and not is_url(file.path)]
        copies = {path: f"{name}-{number}" for number, path in enumerate(local)}
        # Spark puts each in an executor's folder under its bare name, which must be unique.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tidemill-"))
        for path, copy in copies.items():
            self._context.addFile(shutil.copyfile(path, f"{folder}/{copy}"))
        return copies

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        context = self._context
        if self.is_remote and not self._shipped:
            packed = environment.pack(work.load_job(), work.store, self._extras)
            context.addArchive(f"{packed.as_uri()}#{environment.FOLDER}")
            context.environment["PYTHONPATH"] = environment.FOLDER
            self._shipped = True
        context.pythonExec = self.params["python"] if self.is_remote else sys.executable
        context.parallelize(tasks, len(tasks)).foreachPartition(partial(_perform, work))

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _context(self) -> SparkContext:
        master, submitted = self.params["master"], "PYSPARK_GATEWAY_PORT" in os.environ
        is_local = master.startswith("local") if master else not submitted
        settings = {**QUIET, **(LOCAL if is_local else {}), **self.params["conf"]}
        conf = SparkConf().setAll([(name, str(value)) for name, value in settings.items()])
        return self._stack.enter_context(SparkContext(master, "tidemill", conf=conf))


def _perform(work: Work, tasks: Iterable[str]) -> None:
    with Session(work) as session:
        for task in tasks:
            session.perform(task)
