"""Guess how the tables join, from foreign keys, or from columns named after other tables."""

import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.operations.draft.survey import Surveyed, bare

SAMPLE_ROOTS = 5
SAMPLE_CHILDREN = 20
RESERVED = ("row", "save", "len", "sorted", "each")


@dataclass
class Join:
    name: str
    """Of the step, and of the function's parameter."""
    use: str
    input: str
    table: Surveyed
    by: str
    is_list: bool = False


class Plan:
    def __init__(self, tables: Sequence[Surveyed], root: str | None, versions: str = "") -> None:
        """`versions` is given if the tables are a database's."""
        self._tables, self.versions = tables, versions
        if root is None:
            simple = [table for table in tables if len(table.key) == 1] or tables
            self.root = max(simple, key=lambda table: (self._reach(table), len(table.rows)))
        elif not (chosen := [table for table in tables if table.name.lower() == root.lower()]):
            raise InputError(unknown("table", root, [table.name for table in tables]))
        else:
            self.root = chosen[0]
        self.joins: list[Join] = []
        self.parameter = self._free(self.root.name)
        self._look_up(self.root, self.root.name)
        for table in tables:
            for field, target in self._references(table):
                if target is self.root and not self._has(table):
                    self.joins.append(
                        child := Join(
                            self._free(table.name), "children", self.root.name, table, field, True
                        )
                    )
                    if len(table.key) > 1:  # a link table
                        self._look_up(table, child.name, is_list=True)

    def sample(self) -> dict[str, list[Record]]:
        """Return a few roots, and the rows that they join with."""
        rows = {self.root.name: self.root.rows[:SAMPLE_ROOTS]}
        flows = dict(rows)
        for join in self.joins:
            ours, theirs = join.by, join.table.key[0]
            if join.use == "children":
                ours, theirs = self.root.key[0], join.by
            wanted = {row[ours] for row in flows[join.input]}
            found = [row for row in join.table.rows if row[theirs] in wanted][:SAMPLE_CHILDREN]
            flows[join.name] = rows[join.table.name] = found or join.table.rows[:1]
        return rows

    def columns(self) -> Iterator[tuple[str, str, str]]:
        """Yield each output column's name and type, and the Python that gives its value."""
        followed = {(join.input, join.by) for join in self.joins if join.use == "lookup"}
        for field, kind in self.root.fields.items():
            yield field, kind, f"{self.parameter}[{field!r}]"
        for join in self.joins:
            skipped = {*join.table.key, *(by for input, by in followed if input == join.name)}
            fields = {f: kind for f, kind in join.table.fields.items() if f not in skipped}
            if join.use == "children":
                yield f"{join.name}_count", "int", f"len({join.name})"
            elif not join.is_list:
                for field, kind in fields.items():
                    yield (
                        f"{join.name}_{snake(field)}",
                        kind,
                        f"{join.name} and {join.name}[{field!r}]",
                    )
            elif field := next((f for f, kind in fields.items() if kind == "str"), ""):
                yield (
                    f"{join.name}_{snake(field)}s",
                    "json",
                    f"[each[{field!r}] for each in {join.name} if each]",
                )

    def _look_up(self, table: Surveyed, input: str, is_list: bool = False) -> None:
        for field, target in self._references(table):
            if not self._has(target):
                self.joins.append(
                    join := Join(self._free(target.name), "lookup", input, target, field, is_list)
                )
                if not is_list:
                    self._look_up(target, join.name)

    def _references(self, table: Surveyed) -> Iterator[tuple[str, Surveyed]]:
        for field, kind in table.fields.items():
            for target in self._tables:
                names = f"{bare(target.name)}id", f"{bare(target.name).removesuffix('s')}id"
                fits = [target.fields[part] for part in target.key] == [kind]
                is_named = bare(field) in names and fits
                if table.references:
                    is_named = table.references.get(field) == target.name
                if target is not table and is_named:
                    yield field, target

    def _reach(self, table: Surveyed) -> int:
        reached = [table]
        for each in reached:
            reached += [t for _, t in self._references(each) if not any(t is r for r in reached)]
        return len(reached)

    def _has(self, table: Surveyed) -> bool:
        return table is self.root or any(join.table is table for join in self.joins)

    def _free(self, name: str) -> str:
        name = snake(name)
        return f"{name}_" if keyword.iskeyword(name) or name in RESERVED else name


def snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", name).lower()
