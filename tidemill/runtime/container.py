from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from tidemill.connectors.files.paths import Entry
from tidemill.core.feed import Input
from tidemill.model.errors import TidemillError
from tidemill.model.spec import Options
from tidemill.runtime.work import Work


class Container(ABC):
    """Runs sessions inside an engine, and is found in the entry points `tidemill.containers`.

    It holds no job logic and returns no results: records never pass through the engine.
    """

    Params: ClassVar[type[BaseModel]] = Options
    """The options of the container's section in a profile."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params

    @property
    def is_remote(self) -> bool:
        """Tasks run on other machines, so their work carries the job's files."""
        return False

    def share(self, files: Sequence[Entry], name: str) -> dict[str, str]:
        """Put a snapshot's files in reach of tasks, and return the place of each that was copied.

        The places must follow from `name` alone, or an interrupted dump could not resume.
        """
        return {}

    @abstractmethod
    def run(self, work: Work, tasks: Sequence[str]) -> None:
        """Call `Session(work).perform(task)` at least once for each task, in any order."""

    def stream(self, work: Work, input: Input) -> None:
        """Run `Session(work).follow(input)` to its end."""
        raise TidemillError("this container runs only dumps: stream with --on local or --on beam")

    def cancel(self) -> None:  # noqa: B027
        """Make `stream` return, if the engine would wait on after its readers have ended."""

    def close(self) -> None:  # noqa: B027
        """Release the engine, and remove the copies."""
