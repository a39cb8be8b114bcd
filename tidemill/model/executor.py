"""What an author writes: an executor, or a plain function."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel

from tidemill.model.wiring import Shape, Wiring

F = TypeVar("F", bound=Callable[..., Sequence[Any]])


class Drop(enum.Enum):
    DROP = enum.auto()


DROP = Drop.DROP
"""Return this in place of an output, and the record reaches no step below that output."""


class Executor:
    """One step of a chain. Each thread has an instance of its own.

    Define `execute` with one parameter for each input. It returns the output, or a tuple if the
    step names several; as a generator it gives any number. It may be called again for the same
    record, and parity needs the same result each time. All three methods may be async.
    """

    Params: ClassVar[type[BaseModel] | None] = None
    """Declare options here to have `check` validate them. Without it, any are accepted."""

    execute: Callable[..., Any]

    def init(self, params: dict[str, Any]) -> None:
        """Called once, before the first record, with the step's options and their defaults."""

    def cleanup(self) -> None:
        """Called once at the end, after a failure too. A killed process does not get here."""

    @classmethod
    def wire(cls, step: Wiring) -> Shape | None:
        """Called as the job loads, to check the step and say what is known of its output."""
        return None


def batch(function: F) -> F:
    """Mark a function or an `execute` that takes a list for each input, and returns a list.

    The lists line up. Which records share a batch differs from run to run, so a result must not
    depend on its neighbours.
    """
    function.takes_batches = True  # type: ignore[attr-defined]
    return function
