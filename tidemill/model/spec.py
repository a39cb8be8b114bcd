"""What a job file may say."""

import re
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tidemill.model.expression import ExpressionText
from tidemill.model.periods import Length, parse_length
from tidemill.model.times import parse_span
from tidemill.model.types import parse_type


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,99}", name):
        raise ValueError(f"{name!r} is not a name: use letters, digits, _ and -, a letter first")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return text


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, OSError, ValueError):
        raise ValueError(f"{name!r} is not a time zone, such as Europe/Oslo") from None
    return name


def _sink(text: str) -> str:
    if not text.startswith("queue:") and "://" in text:
        return text
    if not (match := re.fullmatch(r"queue://([^?]*)(?:\?keep=(.*))?", text)):
        raise ValueError("a queue is spelled queue://NAME, or queue://NAME?keep=3d")
    _name(match[1])
    parse_span(match[2] or 0)
    return text


Name = Annotated[str, AfterValidator(_name)]
Span = Annotated[int, BeforeValidator(parse_span, int | str)]
Period = Annotated[int, Field(gt=0), BeforeValidator(parse_span, int | str)]
Calendar = Annotated[Length, BeforeValidator(parse_length, int | str)]
Zone = Annotated[str, AfterValidator(_zone)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Names = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed, list[str] | str)]
TypeName = Annotated[str, AfterValidator(lambda spelling: parse_type(spelling).name)]
Fields = Annotated[dict[str, TypeName], Field(min_length=1)]


class Options(BaseModel):
    """A mapping in which an unknown name is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class PairsSpec(Options):
    between: str = Field(" ", min_length=1, description="What stands between two pairs.")
    within: str = Field("=", min_length=1, description="What stands between a name and its value.")
    encoded: bool = Field(False, description="The values are percent-encoded, as in a URL.")


class PollSpec(Options):
    url: str = Field(description="A database's URL, http(s)://..., or hbase://HOST:PORT/TABLE.")
    every: Period = Field(60_000, description="The pause between two polls, by default 1m.")
    query: str | None = Field(None, description="For a database: a SELECT, which may use :cursor.")
    cursor: str | None = Field(None, description="The field whose highest value is :cursor.")
    start: int | str = Field(0, description="The value of :cursor at first.")
    path: str | None = Field(None, description="For HTTP: where the list is, as in `data.items`.")
    headers: dict[str, str] = Field({}, description="For HTTP: the request's headers.")


class UpstreamSpec(Options):
    versions: Literal["binlog", "lsn", "time"] = Field(
        "binlog", description="What orders the changes: `binlog`, `lsn` or `time`."
    )
    epoch: int = Field(0, ge=0, lt=1 << 16, description="Raised when log positions start again.")
    format: Literal["debezium", "canal", "maxwell"] = Field(
        "debezium", description="That of its messages, unless `--format` gives another."
    )
    writers: list[int] = Field([], description="The ids of the servers that write to one binlog.")


class ForeignKeySpec(Options):
    by: Names = Field(description="The fields that hold the key of the parent.")
    source: str = Field(description="The parent's source.")
    on_delete: Literal["cascade", "set_null", "restrict"] = Field(
        "cascade", description="As in the database: `cascade`, `set_null` or `restrict`."
    )
    on_update: Literal["cascade", "set_null", "restrict"] = Field(
        "cascade", description="The same, for a change of the parent's key."
    )


class SourceSpec(Options):
    fields: Fields = Field(description="The fields to read and keep, with their types.")
    key: Names | None = Field(None, description="The primary key. A source of events has none.")
    read_from: dict[str, Names] = Field(
        {},
        alias="from",
        description="A field's column, if it has another name. For one that was renamed, all of "
        "its names, the oldest last.",
    )
    time: str | None = Field(None, description="When it happened: a timestamp, or an int of ms.")
    id: Names | None = Field(None, description="What names an event; by default its content.")
    arrived: str | None = Field(None, description="When the event reached the broker.")
    lateness: Span = Field(0, description="How long after its time an event may arrive.")
    keep: Period | None = Field(None, description="How long an event is kept; by default for ever.")
    history: Period | Literal["forever"] | None = Field(
        None, description="How long a row's past versions are kept for `as_of`, or `forever`."
    )
    pairs: PairsSpec | None = Field(None, description="Each event is a line of names and values.")
    pattern: Pattern | None = Field(
        None, description="Each event is a line that matches this, with a named group per field."
    )
    time_format: str | None = Field(None, description="How such a line spells `time`, as strptime.")
    poll: PollSpec | None = Field(None, description="Where to fetch the records, now and then.")
    upstream: Names | None = Field(None, description="Its upstream, or those of its shards.")
    table: Names | None = Field(
        None, description="Its name upstream, as TABLE or DATABASE.TABLE. Shards: a list, or `*`."
    )
    foreign_keys: list[ForeignKeySpec] = Field(
        [], description="Those whose cascades the log leaves out. `mysql://` finds them itself."
    )
    timezone: Zone | None = Field(
        None, description="The zone of its times that have none, as Asia/Shanghai. By default, UTC."
    )
    infinity: Literal["clamp"] | None = Field(
        None, description="With `clamp`, an infinite time is the first or the last that there is."
    )
    epoch_is_null: bool = Field(
        False, description="Read 1970-01-01 00:00 as null: Debezium sends a zero date so."
    )
    encodings: dict[str, Literal["bit", "time", "number"]] = Field(
        {}, description="For Debezium without schemas, what a field is: `bit`, `time` or `number`."
    )
    defaults: dict[str, Any] = Field(
        {}, description="A field's value where a change lacks it, as before its column was added."
    )
    on_truncate: Literal["stop", "delete"] = Field(
        "stop", description="What a TRUNCATE does: `stop` or `delete`."
    )
    decimals: Literal["text", "base64"] | None = Field(
        None, description="How Debezium sends them: `text` or `base64`."
    )
    columns: list[str] | None = Field(None, description="The columns of files with no header.")
    dialect: Literal["quoted", "escaped", "plain", "spark"] | None = Field(
        None, description="That of its delimited files: `quoted`, `escaped`, `plain` or `spark`."
    )
    cache: Literal["lru", "whole", "none"] = Field(
        "lru", description="How a worker holds what `lookup` reads: `lru`, `whole` or `none`."
    )
    nulls: list[str] | None = Field(None, description="The texts that mean null in those files.")

    def stored_name(self, field: str) -> str:
        """A mirror keeps a field under its column's oldest name, so that either can be renamed."""
        return self.read_from.get(field, [field])[-1]

    def spelled(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def as_stored(self) -> Self:
        name = self.stored_name

        def by_column(options: dict[str, Any]) -> dict[str, Any]:
            return {name(field): value for field, value in options.items()}

        named = {option: getattr(self, option) for option in ("fields", "defaults", "encodings")}
        changed: dict[str, Any] = {option: by_column(each) for option, each in named.items()}
        changed["read_from"] = by_column({f: n for f, n in self.read_from.items() if len(n) > 1})
        changed["key"] = self.key and list(map(name, self.key))
        changed["time"] = self.time and name(self.time)
        changed["foreign_keys"] = [
            key.model_copy(update={"by": list(map(name, key.by))}) for key in self.foreign_keys
        ]
        return self.model_copy(update=changed)


class Stored(Options):
    """What any table takes, whatever writes it."""

    layout: Literal["columns", "json"] = Field(
        "columns", description="`columns` for a cell per field, or `json` for one."
    )
    salt: int = Field(0, ge=0, le=256, description="Spread the row keys over this many prefixes.")
    publish: Annotated[str, AfterValidator(_sink)] | None = Field(
        None, description="The queue://NAME, or a plugin's URL, that gets each written row."
    )
    redis: str | None = Field(
        None, description="The redis://HOST:PORT/DB that keeps a copy to serve."
    )
    send: Names = Field([], description="The receivers that are kept equal to it.")


class TableSpec(Stored):
    row_per: str = Field(description="The source, or other table, whose chain writes this table.")
    fields: Fields = Field(description="The columns, with their types.")
    key: Names | None = Field(None, description="The source's key, and then any further fields.")
    time: str | None = Field(
        None,
        description="Lets `key` be any fields. Of records with one key, the latest is kept.",
    )
    newest: int | None = Field(None, gt=0, le=1000, description="Keep this many for each key.")
    sub_key: Names | None = Field(None, description="Among those, keep one for each of its values.")
    top: int | None = Field(None, gt=0, le=1000, description="Keep this many, by `rank`.")
    rank: ExpressionText | None = Field(None, description="An expression over the fields.")
    order: Literal["highest", "lowest"] = Field("highest", description="Which rank comes first.")


class Summing(Stored):
    source: str = Field(alias="from", description="The source or table to sum up.")
    by: Names = Field([], description="The fields that have a row for each of their values.")
    where: ExpressionText | None = Field(None, description="Which records count.")
    values: dict[Name, str] = Field(min_length=1, description="Each column, and its aggregate.")
    timezone: Zone | None = Field(None, description="The zone whose clock the periods go by.")


class TotalSpec(Summing):
    every: Calendar | None = Field(
        None, description="A row for each such period, named in `start`: 1h, 1d, week or 3 months."
    )
    time: str | None = Field(None, description="What picks the period; by default the source's.")
    checkpoint: Period = Field(
        600_000, description="For `as_of`: how often the running total is stored, by default 10m."
    )


class WindowSpec(Summing):
    window: Calendar = Field(description="The length of a window: 5m, 1d, week or 3 months.")
    every: Calendar | None = Field(None, description="How often one ends; by default its length.")
    split: dict[Name, ExpressionText] = Field(
        {}, max_length=1, description="A name for `by`, and the list that an event counts under."
    )
    time: str | None = Field(None, description="Of a table: what picks a row's window.")
    lateness: Span = Field(0, description="Of a table: how long after its end a window is judged.")
    keep: Period | None = Field(None, description="How long a row is kept; by default for ever.")


class Folding(Stored):
    source: str = Field(alias="from", description="The source or table whose records are folded.")
    by: Names = Field([], description="The fields that have a state for each of their values.")
    where: ExpressionText | None = Field(None, description="Which records count.")
    time: str | None = Field(None, description="What orders them; by default the source's `time`.")
    every: Calendar = Field(3_600_000, description="How often state is stored, by default 1h.")
    timezone: Zone | None = Field(None, description="The zone whose clock the periods go by.")
    wait: Span | None = Field(
        None, description="Fold a period only this long after its end, and not as records come."
    )


class FoldSpec(Folding):
    use: str = Field(description="MODULE:NAME, from (state, events) to (state, rows).")
    every: Calendar = Field(description="The period whose events the function gets together.")
    fields: Fields = Field(description="The columns of its rows, with their types.")
    key: Names | None = Field(None, description="`by`, and then any further fields.")
    params: dict[str, Any] = Field({}, description="The function's keyword-only arguments.")


class SessionSpec(Folding):
    gap: Period = Field(description="The longest pause within one session.")
    values: dict[Name, str] = Field({"events": "count"}, description="Columns and aggregates.")


class SequenceSpec(Folding):
    first: ExpressionText = Field(description="True of an event that starts the sequence.")
    then: ExpressionText = Field(description="True of one that completes it.")
    within: Period = Field(description="The longest time between the two.")


class QuerySpec(Options):
    use: str = Field(description="MODULE:NAME, which takes the tables and the request's options.")


class FormulaSpec(Stored):
    values: dict[Name, ExpressionText] = Field(
        min_length=1, description="Each column, as an expression over other variables."
    )
    keep: Period | None = Field(None, description="How long a row is kept; by default for ever.")


class Alerting(Stored):
    send: Names = Field([], description="The receivers of its alerts.")


class RuleSpec(Alerting):
    when: ExpressionText = Field(description="An expression over variables. A true one is a hit.")
    threshold: float | None = Field(None, description="What `threshold` is where none is loaded.")
    hits: int = Field(1, gt=0, description="How many hits `within` the period raise an alert.")
    within: Period | None = Field(None, description="That period, which ends with the last hit.")
    cooldown: Span = Field(0, description="The least time between two alerts for one key.")
    keep: Period | None = Field(None, description="How long a row is kept; by default for ever.")


class AbsenceSpec(Alerting):
    after: str = Field(description="The source of what starts the wait.")
    expect: str = Field(description="The source of what should follow.")
    by: Names = Field(description="The fields that the two share.")
    within: Period = Field(description="How long to wait.")


class ReceiverSpec(Options):
    url: str = Field(
        description="opensearch, elasticsearch, kafka, queue, or a database's URL. For alerts "
        "also http(s), smtp(s) or store."
    )
    headers: dict[str, str] = Field({}, description="For HTTP or search: the requests' headers.")
    sender: str = Field("tidemill@localhost", alias="from", description="For mail: the sender.")
    to: Names = Field([], description="For mail: the recipients.")
    subject: str = Field("{rule}: {key}", description="For mail: the subject.")
    table: Name | None = Field(
        None, description="For a database: the table. By default that which is sent, or `alerts`."
    )
    format: Literal["json", "avro"] = Field(
        "json", description="For rows in Kafka: `json` or `avro`."
    )
    settings: dict[str, Any] = Field({}, description="For Kafka, search or a plugin: its settings.")

    @model_validator(mode="after")
    def _can_send(self) -> Self:
        if not re.match(r"[\w+]+://|\$\{", self.url):
            raise ValueError("`url` begins with its kind, as in https:// or smtp://")
        if self.url.startswith("smtp") and not self.to:
            raise ValueError("a mail needs `to`")
        return self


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


class JobSpec(UpstreamSpec):
    """A job with no `upstreams` has one, which these same keys describe."""

    name: Name = Field(description="Names the job's state in the store.")
    upstreams: dict[Name, UpstreamSpec] = Field({}, description="Logs of changes, if several.")
    expressions: Literal["python", "sql"] = Field(
        "python", description="With `sql`, a step's expression treats every null as a total's does."
    )
    files: list[str] = Field([], description="Patterns for data files that the executors read.")
    requires: list[str] = Field([], description="Modules to ship that no import statement names.")
    shards: int = Field(
        16, gt=0, le=256, description="Into how many parts workers divide the keys of windows."
    )
    sources: dict[Name, Any] = Field(min_length=1, description="Tables upstream, and events.")
    tables: dict[Name, Any] = Field({}, description="The tables that chains write.")
    chains: dict[str, dict[Name, Any]] = Field({}, description="Named steps, by their root source.")
    totals: dict[Name, Any] = Field({}, description="Tables that sum a source or a table up.")
    folds: dict[Name, Any] = Field({}, description="Tables made from each key's events, in order.")
    variables: dict[Name, Any] = Field({}, description="Windows, and formulas over them.")
    rules: dict[Name, Any] = Field({}, description="What raises an alert.")
    receivers: dict[Name, Any] = Field({}, description="Where rows and alerts are sent.")
    queries: dict[Name, Any] = Field({}, description="Functions over the tables, for `serve`.")
    subchains: dict[Name, Any] = Field({}, description="Chains that serve as one step.")
