"""Every job in the store, with its health. The others are read from their stored files alone."""

from pathlib import Path

import msgspec

from tidemill.jobfile.load import empty_job
from tidemill.model.errors import StoreError, TidemillError
from tidemill.operations import status
from tidemill.operations.serve.service import Service
from tidemill.runtime import revisions
from tidemill.state import owners
from tidemill.state.state import State

NO_REVISION = "none"


class Summary(msgspec.Struct):
    job: str
    is_served: bool
    """This server is for it, and so has its tables."""
    is_healthy: bool | None
    """Null if that cannot be told from here."""
    problems: list[str]
    workers: int = 0
    lag_s: float | None = None
    dead_letters: int = 0
    version: str = ""


class Jobs:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._outlines: dict[str, tuple[State, str]] = {}

    def listed(self) -> list[Summary]:
        state = self._service.reach()
        others = sorted(owners.jobs(state.store) - {state.job.name})
        return [_summary(self._service.latest[0], is_served=True), *map(self._other, others)]

    def _other(self, name: str) -> Summary:
        unknown = State(empty_job(name, Path()), self._service.state.store), NO_REVISION
        try:
            state, id = revisions.outlined(*self._outlines.get(name, unknown))
            if id == NO_REVISION:
                raise TidemillError("the store holds no files of it: ask `tidemill status`")
            self._outlines[name] = state, id
            return _summary(status.read(state, self._service.max_lag_s)[0], is_served=False)
        except StoreError:
            raise
        except TidemillError as error:
            return Summary(name, False, None, [str(error)])


def _summary(found: status.Status, is_served: bool) -> Summary:
    alive = sum(worker.state == "alive" for worker in found.workers)
    figures = alive, found.lag_s, found.dead_letters, next((v.id for v in found.versions), "")
    return Summary(found.job, is_served, not found.problems, found.problems, *figures)
