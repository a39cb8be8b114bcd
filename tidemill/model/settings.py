"""What a profile may say: all that differs between a laptop and a cluster."""

import os
import re
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tidemill.model.errors import TidemillError
from tidemill.model.spec import Names, Options


class Tuning(Options):
    processes: int | None = Field(
        None, gt=0, description="Processes of `local`, and of local Hadoop. By default, one a core."
    )
    threads: int = Field(2, gt=0, description="Threads that apply changes in one worker.")
    dispatch: str = Field(
        "round_robin", description="What picks a change's thread: `round_robin`, `key` or a field."
    )
    hot_share: float = Field(
        0.1, gt=0, le=1, description="Share of the changes above which one key is hot."
    )
    batch_records: int = Field(100_000, gt=0, description="Most changes that one batch takes.")
    buffer_records: int = Field(100_000, gt=0, description="Most changes that wait for threads.")
    page_rows: int = Field(4000, gt=0, description="Most roots that are built under one ticket.")
    fanout_rows: int = Field(
        1000, gt=0, description="Roots above which one change's work becomes a stored task."
    )
    cache_mb: float = Field(64, ge=0, description="Size of a process's cache of looked-up rows.")
    lease_s: float = Field(600, gt=0, description="Age at which a ticket is given up.")
    stall_s: float = Field(
        12, gt=0, description="Time on one record, or one batch, after which a step counts as hung."
    )
    error_budget: int = Field(0, ge=0, description="Most dead letters that the store may hold.")
    live: bool = Field(True, description="Run whichever version of the job the store holds.")
    task_bytes: int = Field(16 << 20, gt=0, description="Most snapshot bytes that one task loads.")
    task_rows: int = Field(50_000, gt=0, description="Most rows, roughly, that one task builds.")
    snapshot_rows_s: float | None = Field(
        None, gt=0, description="Most rows a second that a dump reads from one database."
    )
    audit_rows_s: float = Field(500, gt=0, description="Most rows a second that an audit reads.")
    connectors: dict[str, dict[str, Any]] = Field({}, exclude=True)
    """The profile's sections for sources and sinks, by name. It reaches every task with the rest.
    """

    @property
    def lease_ms(self) -> int:
        return int(self.lease_s * 1000)

    @property
    def cores(self) -> int:
        """How many of this machine's cores a container keeps busy."""
        return self.processes or os.cpu_count() or 1


class Kerberos(Options):
    keytab: str | None = Field(
        None, description="By default KRB5_CLIENT_KTNAME, or `kinit`'s ticket."
    )
    principal: str | None = Field(None, description="By default the keytab's first.")
    config: str | None = Field(None, description="The krb5.conf to use; by default KRB5_CONFIG.")


class NamedRun(Options):
    """A stream or a dump that `tidemill start`, and the console, may start by its name."""

    job: str | None = Field(None, description="The job that it is for; by default any.")
    input: Names = Field([], description="As `--input`: one, or a list.")
    on: str = Field("local", description="As `--on`.")
    error_budget: int | None = Field(None, ge=0, description="As `--error-budget`.")


class NamedStream(NamedRun):
    format: Names = Field([], description="As `--format`.")
    audit: Names = Field([], description="As `--audit`.")
    mend: bool = Field(False, description="As `--mend`.")


class NamedDump(NamedRun):
    as_of: Names = Field([], description="As `--as-of`.")
    only: Names = Field([], description="As `--only`.")
    changed: bool = Field(False, description="As `--changed`.")


class Conf(BaseModel, extra="allow", frozen=True):
    """A profile. Any further section belongs to the container or the connector of that name."""

    store: str | None = Field(None, description="A folder, or hbase://HOST:PORT/PREFIX.")
    worker: Tuning = Field(Tuning(), description="How workers and tasks are sized.")
    kerberos: Kerberos = Field(Kerberos(), description="Who this machine's commands log in as.")
    streams: dict[str, NamedStream] = Field({}, description="What `start` may run, by name.")
    dumps: dict[str, NamedDump] = Field({}, description="The same for `full`.")

    def runs(self, job: str) -> dict[str, NamedStream | NamedDump]:
        named = self.streams | self.dumps
        return {name: run for name, run in named.items() if run.job in (None, job)}


def section(model: type[BaseModel] | None, name: str, tuning: Tuning) -> dict[str, Any]:
    """Return a connector's section of the profile, with its defaults. `expand` it before use."""
    try:
        return dict(model(**tuning.connectors.get(name, {}))) if model else {}
    except ValidationError as error:
        problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
        raise TidemillError(f"the profile's `{name}` section: {problem}") from None


def expand(value: Any) -> Any:
    """Fill in each ${NAME} or ${NAME:-default}. Do it at the last moment: it may be a secret."""

    def fill(match: re.Match[str]) -> str:
        if (found := os.environ.get(match[1]) or match[2]) is None:
            raise TidemillError(f"the environment variable {match[1]} is not set")
        return found

    if isinstance(value, dict):
        return {name: expand(inner) for name, inner in value.items()}
    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", fill, value) if isinstance(value, str) else value


def without_secrets(error: Exception, settings: Any) -> str:
    """Describe an error, leaving out whatever the settings took from the environment."""
    text = str(getattr(error, "orig", error)).partition("\n")[0]
    if isinstance(error, ModuleNotFoundError):
        text = f"install {error.name}"
    values = [os.environ.get(name, "") for name in re.findall(r"\$\{(\w+)", str(settings))]
    # A library may quote a URL's password, path or query without the rest of it.
    parts = [part for value in values for part in re.split(r"[/:@?&=\s]", value) if len(part) > 5]
    for secret in filter(None, [*values, *parts]):
        text = text.replace(secret, "***")
    return text if isinstance(error, TidemillError) else f"{type(error).__name__}: {text}"
