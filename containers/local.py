"""This process, and a helper for each further core."""

from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

from tidemill.job.conf import Tuning
from tidemill.run.container import Container
from tidemill.run.crew import Crew
from tidemill.run.session import Session
from tidemill.run.work import Work
from tidemill.stream.feed import Input


class Local(Container):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(params)
        self._crew: Crew | None = None

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with Session(work) as session:
            self._crew = self._crew or Crew(work, session.job.logic, _processes(work) - 1)
            offers = [self._crew.offer(work, "perform", task) for task in reversed(tasks)]
            try:
                for task, offer in zip(tasks, reversed(offers), strict=True):
                    if any(
                        each.done() and not each.cancelled() and each.exception() for each in offers
                    ):
                        break
                    if offer.cancel():
                        session.perform(task)
            finally:
                wait(taken := [offer for offer in offers if not offer.cancel()])
            for offer in taken:
                offer.result()

    def stream(self, work: Work, input: Input) -> None:
        with Session(work) as session:
            for _ in session.follow(input, _processes(work)):
                pass

    def close(self) -> None:
        if self._crew:
            self._crew.close()


def _processes(work: Work) -> int:
    return Tuning(**work.tuning).cores
