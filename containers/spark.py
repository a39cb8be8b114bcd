"""Spark: a job for each pass, with a partition for each task."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from pydantic import Field
from pyspark import SparkConf, SparkContext

from tidemill import TidemillError
from tidemill.job.spec import Options
from tidemill.run.container import Container
from tidemill.run.work import Session, Work


class Spark(Container):
    class Params(Options):
        master: str = Field("local[*]", description="Spark's master URL.")
        conf: dict[str, str | int | bool] = Field({}, description="Spark properties.")

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(params)
        if not shutil.which(
            "java", path=os.environ.get("JAVA_HOME") and f"{os.environ['JAVA_HOME']}/bin"
        ):
            raise TidemillError("Spark needs Java 17 or later: install it, or set JAVA_HOME")
        self._context: SparkContext | None = None

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        self._context = self._context or self._start()
        self._context.parallelize(tasks, len(tasks)).foreachPartition(partial(_perform, work))

    def close(self) -> None:
        if self._context:
            self._context.stop()

    def _start(self) -> SparkContext:
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        settings = {
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.log.level": "OFF",
            **self.params["conf"],
        }
        conf = SparkConf().setAll([(name, str(value)) for name, value in settings.items()])
        return SparkContext(self.params["master"], "tidemill", conf=conf)


def _perform(work: Work, tasks: Iterable[str]) -> None:
    with Session(work) as session:
        for task in tasks:
            session.perform(task)
