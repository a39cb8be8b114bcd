"""What an executor sees of the job while it is checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tidemill.model.errors import unknown
from tidemill.model.expression import Expression, parse
from tidemill.model.inference import check_types
from tidemill.model.schemas import SourceSchema, Table
from tidemill.model.types import Type

T = TypeVar("T")


class Hop(NamedTuple):
    """One step from a row that has changed towards the roots that read it."""

    source: str
    fields: tuple[str, ...]
    is_up: bool = False
    """It leads from a row's key to the parent that these fields name. Otherwise it leads from a
    value to the keys of the rows that have it in these fields, by way of a key index.
    """


Way = tuple[Hop, ...]


class At(NamedTuple):
    """The values of a key, and the time in microseconds as of which its row is wanted."""

    values: tuple[Any, ...]
    time: int


@dataclass(frozen=True)
class Read:
    """What a step asks of a source: the row that has a key, or all that have some values."""

    source: str
    fields: tuple[str, ...]
    children: bool
    own: bool
    """It always asks with the root's own key, so no other root reads that row."""
    follow: bool = True
    """A change to what it read builds the root again."""
    way: Way | None = None
    """How to get from what it asked for to the roots. Without one, each build stores links."""
    as_of: bool = False
    """It asks with an `At`. Its links have the time, so a change builds only the later roots."""
    timeline: str = ""
    """If set, it asks this fold of the source, and not the source's rows."""
    then: "Read | None" = None
    """For children as of a time: how each child's own versions are read."""

    @property
    def needs_links(self) -> bool:
        return self.follow and self.way is None


@dataclass(frozen=True)
class Shape:
    """What is known, before any record flows, of the values under one name."""

    fields: Mapping[str, Type | None] | None = None
    key: tuple[str, ...] | None = None
    """Set for rows of a source."""
    is_root: bool = False
    """The value is the chain's own row, unchanged."""
    is_list: bool = False
    is_broken: bool = False
    """A mistake above, already reported, hides the shape."""


@dataclass
class Wiring:
    """One step, as its executor's `wire` sees it. A source or table with mistakes is None."""

    report: Callable[[str, str], None]
    """Takes the name of an option, and what is wrong with it."""
    root: str
    sources: Mapping[str, SourceSchema | None]
    tables: Mapping[str, Table | None]
    names: Sequence[str]
    inputs: Sequence[Shape]
    params: dict[str, Any]
    """`wire` may add to these, and `init` gets the result."""
    null_safe: bool = False
    """The job has `expressions: sql`."""
    read: Read | None = field(default=None, init=False)
    """If set, `execute` returns keys (a tuple, None, or a list of such), and rows flow on.

    If the executor has a method `found(keys, rows)`, its result flows on in their place.
    """
    table: str | None = field(default=None, init=False)
    """If set, what `execute` returns is written there."""

    def choose(self, option: str, kind: str, known: Mapping[str, T | None]) -> T | None:
        """Return what the option names."""
        if self.params[option] not in known:
            self.report(option, unknown(kind, self.params[option], known))
        return known.get(self.params[option])

    def require(self, option: str, fields: Iterable[str], known: Iterable[str] | None) -> bool:
        """Report each of the fields that is known to be absent, and say if all is well."""
        missing = [] if known is None else [name for name in fields if name not in known]
        for name in missing:
            self.report(option, unknown("field", name, known or ()))
        return not missing

    def expression(self, option: str, text: str, types: Mapping[str, Type | None] | None) -> None:
        """Check an expression over these fields, if they are known. `in_step` makes it."""
        self.params["null_safe"] = self.null_safe
        if self.require(option, Expression(text).names, types):
            try:
                check_types(parse(text), types or {})
            except ValueError as error:
                self.report(option, str(error))

    def record(self, index: int = 0) -> Shape:
        """Return the shape of an input that must be one record, not a list."""
        if self.inputs[index].is_list:
            self.report("input", f"{self.names[index]!r} is a list; pass it through explode first")
        return self.inputs[index]
