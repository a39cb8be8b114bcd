"""The errors that Tidemill raises. Each message is complete, and is shown without a traceback."""

import difflib
from collections.abc import Iterable


class TidemillError(Exception):
    """Something that the user can put right."""

    outcome = "refused"
    """How `--json` and `history` class a command that it ends."""


class WrongArgument(TidemillError, ValueError):
    """A caller in Python gave something that makes no sense."""


class JobError(TidemillError):
    """Mistakes in a job or a profile, one to a line."""

    outcome = "bad_input"


class InputError(TidemillError):
    """A record or a file that cannot be read."""

    outcome = "bad_input"


class Unreachable(InputError):
    """The server of an input does not answer."""

    outcome = "outage"


class Implausible(InputError):
    """A guard has refused a snapshot that can be read."""

    outcome = "refused"


class StoreError(TidemillError):
    """The store refused a call, or stayed out of reach."""

    outcome = "outage"


class DamagedRow(TidemillError):
    """A stored row does not fit its table's fields."""

    outcome = "failed"


class WrongRows(TidemillError):
    """A check of the store has run to its end, and has found something."""

    outcome = "failed"


class NeedsDump(TidemillError):
    """The job reads something that only a full dump can load."""


class TakenOver(TidemillError):
    """Another version of the job now owns the store."""

    outcome = "superseded"


class Rejected(TidemillError):
    """A sink has taken all its updates but these, which it never will."""

    def __init__(self, reasons: dict[bytes, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons
        """By the update's id."""


class ReceiverError(TidemillError):
    """A receiver could not be reached, or has refused a whole call."""

    def __init__(self, message: str, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.outcome = "refused" if is_lasting else "outage"
        self.is_lasting = is_lasting
        """It will not pass until someone acts."""


class EngineError(TidemillError):
    """The engine failed, and no task gave a reason of its own."""

    outcome = "outage"


class LoginError(TidemillError):
    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass
        """Trying again may help."""


class SignatureError(TidemillError):
    """Stored code is not what someone with the signing key published."""


class FoldError(TidemillError):
    """A fold has failed on some key, or its state is past the limit."""


class StepError(TidemillError):
    """A step failed on the row of `source` that has `key`."""

    outcome = "failed"

    def __init__(self, message: str, source: str = "", key: bytes = b"", step: str = "") -> None:
        super().__init__(message)
        self.source = source
        self.key = key
        self.step = step


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that a name is unknown, with the likeliest one or else all of them."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := difflib.get_close_matches(str(name).lower(), choices, n=1):
        hint = f"did you mean {choices[close[0]]!r}?"
    else:
        hint = f"choose from {', '.join(choices.values())}" if choices else "there are none"
    return f"no {kind} named {name!r}; {hint}"


class Stopped(TidemillError):
    """The driver asked for the work to end."""

    outcome = "stopped"


def described(error: BaseException) -> str:
    """Name the kind of an error, unless it is ours and so speaks for itself."""
    if isinstance(error, MemoryError):
        return "out of memory: lower `page_rows` or `batch_records` in the profile's `worker`"
    return str(error) if isinstance(error, TidemillError) else f"{type(error).__name__}: {error}"


def outcome_of(error: BaseException) -> str:
    return error.outcome if isinstance(error, TidemillError) else "failed"
