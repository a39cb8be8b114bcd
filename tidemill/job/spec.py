"""What a job file may say."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tidemill.types import parse_type


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,99}", name):
        raise ValueError(f"{name!r} is not a name: use letters, digits, _ and -, a letter first")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
TypeName = Annotated[str, AfterValidator(lambda spelling: parse_type(spelling).name)]
Fields = Annotated[dict[str, TypeName], Field(min_length=1)]


class Options(BaseModel):
    """A mapping in which an unknown name is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class SourceSpec(Options):
    key: Names = Field(description="The field or fields of the primary key.")
    fields: Fields = Field(description="The fields to mirror, with their types.")
    table: str | None = Field(None, description="Its name upstream, as TABLE or DATABASE.TABLE.")
    on_truncate: Literal["stop", "delete"] = Field("stop", description="What a TRUNCATE does.")
    decimals: Literal["text", "base64"] | None = Field(None, description="As Debezium sends them.")
    columns: list[str] | None = Field(None, description="The columns of files with no header.")
    dialect: Literal["quoted", "escaped", "plain"] | None = Field(
        None, description="How its delimited files hold a separator or a line break in a value."
    )
    cache: Literal["lru", "whole", "none"] = Field(
        "lru", description="How a worker holds the rows that `lookup` reads."
    )
    nulls: list[str] | None = Field(None, description="The texts that mean null in those files.")


class TableSpec(Options):
    row_per: str = Field(description="The source whose chain writes this table.")
    fields: Fields = Field(description="The columns, with their types.")
    key: Names | None = Field(None, description="The source's key, and then any further fields.")
    layout: Literal["columns", "json"] = Field("columns", description="A cell per field, or one.")
    salt: int = Field(0, ge=0, le=256, description="Spread the row keys over this many prefixes.")


class StepSpec(BaseModel, extra="allow", frozen=True):
    use: str = Field(description="An executor's name, a subchain's, or MODULE:NAME.")
    input: Names = Field(description="The chain's source, or outputs of other steps.")
    output: Names | None = Field(None, description="Names for the outputs; by default the step's.")


class Pace(Options):
    """Options that any step with an async executor takes."""

    concurrency: int = Field(32, gt=0, description="Most calls under way at once, in one thread.")
    timeout_s: float = Field(30, gt=0, description="Longest wait for one call.")


class SubchainSpec(Options):
    input: Names = Field(description="What its steps call the inputs.")
    output: Names = Field(description="The outputs of its steps that it gives.")
    steps: dict[Name, Any] = Field(min_length=1, description="Steps, as in a chain.")


class JobSpec(Options):
    name: Name = Field(description="Names the job's state in the store.")
    versions: Literal["binlog", "lsn", "time"] = Field(
        "binlog", description="What orders the changes."
    )
    epoch: int = Field(0, ge=0, lt=1 << 16, description="Raised when log positions start again.")
    files: list[str] = Field([], description="Patterns for data files that the executors read.")
    requires: list[str] = Field([], description="Modules that are imported out of plain sight.")
    sources: dict[Name, Any] = Field(min_length=1)
    tables: dict[Name, Any] = Field(min_length=1)
    chains: dict[str, dict[Name, Any]] = Field(min_length=1)
    subchains: dict[Name, Any] = {}
