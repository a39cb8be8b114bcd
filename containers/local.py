"""This process, and a helper for each further core."""

from collections.abc import Sequence
from typing import Any

from tidemill.core.feed import Input
from tidemill.model.settings import Tuning
from tidemill.runtime.container import Container
from tidemill.runtime.pool import ProcessPool
from tidemill.runtime.session import Session
from tidemill.runtime.work import Work


class Local(Container):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(params)
        self._pool: ProcessPool | None = None

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with Session(work) as session:
            self._pool = self._pool or ProcessPool(work, session.job.logic, _processes(work) - 1)
            self._pool.map(work, Session.perform, session.perform, tasks)

    def stream(self, work: Work, input: Input) -> None:
        with Session(work) as session:
            for _ in session.follow(input, _processes(work)):
                pass

    def close(self) -> None:
        if self._pool:
            self._pool.close()


def _processes(work: Work) -> int:
    return Tuning(**work.tuning).cores
