"""The map-only job that Hadoop runs. Each input line is one task."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from mrjob.job import MRJob
from mrjob.protocol import BytesValueProtocol

from tidemill.runtime.session import Session
from tidemill.runtime.work import Work


class TaskJob(MRJob):  # type: ignore[misc]
    INPUT_PROTOCOL = BytesValueProtocol
    OUTPUT_PROTOCOL = BytesValueProtocol
    HADOOP_INPUT_FORMAT = "org.apache.hadoop.mapred.lib.NLineInputFormat"

    def configure_args(self) -> None:
        super().configure_args()
        self.add_file_arg("--work")

    def mapper_init(self) -> None:
        # To Hadoop, stdout is data: an executor's `print` belongs in the task's log.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        # By name, since on a node this file is a script, and in no package.
        import_module("tidemill.containers.credentials").adopt()
        with open(self.options.work, encoding="utf-8") as file:  # noqa: PTH123
            self.session = Session(Work.decode(file.read()))

    def mapper(self, _: None, line: bytes) -> Iterator[Any]:
        try:
            # Hadoop kills a task that stays silent for ten minutes.
            counts = self.session.perform(line.decode(), lambda: self.set_status("working"))
        except BaseException:
            self.session.close()  # mrjob skips mapper_final after an error
            raise
        for name in "read", "written":
            self.increment_counter("tidemill", name, counts[name])
        return iter(())

    def mapper_final(self) -> None:
        self.session.close()


if __name__ == "__main__":
    TaskJob.run()
