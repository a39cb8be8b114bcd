from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from tidemill.errors import TidemillError
from tidemill.job.spec import Options
from tidemill.run.work import Work
from tidemill.stream.feed import Input


class Container(ABC):
    """Puts sessions inside an engine. It holds no job logic, and returns no results."""

    Params: ClassVar[type[BaseModel]] = Options
    """The options of the container's section in a profile."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params

    @abstractmethod
    def run(self, work: Work, tasks: Sequence[str]) -> None:
        """Call `Session(work).perform(task)` at least once for each task, in any order."""

    def stream(self, work: Work, input: Input) -> None:
        """Apply and commit the batches of `Session(work).read(input)` until they end."""
        raise TidemillError("this container runs only dumps: stream with --on local or --on beam")

    def close(self) -> None:  # noqa: B027
        """Release the engine."""
