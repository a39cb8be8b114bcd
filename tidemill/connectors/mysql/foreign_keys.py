"""The foreign keys that change a source's rows, which InnoDB keeps out of the binlog."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tidemill.connectors.mysql.server import Server
from tidemill.core.database import Reference, Relation
from tidemill.formats.decoder import shard_name
from tidemill.model.cascades import ForeignKey
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec

TableName = tuple[str, str]
"""A table's database and name."""


class Cascading:
    """Sorts them into those that can be applied, and those at which the stream must stop."""

    def __init__(self, server: Server, then: Mapping[str, list[Reference]]) -> None:
        """`then` has the tables' foreign keys as they were at the stream's place, where known."""
        self._server = server
        self.keys: list[ForeignKey] = []
        self.parents: dict[TableName, list[SourceSchema]] = defaultdict(list)
        """Tables that are read only for the keys of their deleted rows."""
        self.untraceable: dict[TableName, str] = {}
        """For a table whose deletes reach a source by a way that cannot be followed, the remedy."""
        self.guarded: dict[TableName, set[str]] = defaultdict(set)
        """The columns of such a table whose updates do so too."""
        self._by_text: list[tuple[Relation, Reference]] = []
        self._given_up: set[Reference] = set()
        self.are_logged = server.variables.get("innodb_native_foreign_keys") == "OFF"  # MySQL 9.6
        for source in server.sources if not self.are_logged else ():
            for table in server.tables[source.name]:
                for reference in table.references:
                    self._add(source, table, reference)
                for reference in {*table.references} ^ {*then.get(table.shard, table.references)}:
                    if (reference.on_delete, reference.on_update) != ("restrict", "restrict"):
                        remedy = f"the foreign keys of {table.name} have changed since"
                        self._give_up(reference, remedy)

    def warnings(self) -> Iterator[str]:
        for place, remedy in self.untraceable.items():
            yield f"a delete in {'.'.join(place)} will stop the stream: {remedy}"
        for table, reference in self._by_text:
            if self._is_spelled_otherwise(table, reference):
                yield (
                    f"some rows of {table.name} spell their key of {reference.parent[1]} in "
                    "another letter case or accent: lookups and cascades will miss them"
                )
        indexed = self._server.job.indexes
        for child, by in sorted({(key.child, key.by) for key in self.keys}.difference(indexed)):
            yield (
                f"each batch in which a parent of {child} goes will scan all of its rows: to "
                f"index them, add [{', '.join(by)}] to its `foreign_keys`"
            )

    def _add(self, source: SourceSchema, table: Relation, reference: Reference) -> None:
        by = tuple(filter(None, map(source.field_of, reference.columns)))
        rules = reference.on_delete, reference.on_update
        if rules == ("restrict", "restrict") or not (by or reference.on_delete == "cascade"):
            return
        if len(by) < len(reference.columns):
            remedy = (
                f"it cascades to {source.name}, so declare {', '.join(reference.columns)} there"
            )
            self._give_up(reference, remedy)
            return
        if any("char" in table.columns[name].type for name in reference.columns):
            self._by_text.append((table, reference))
        wanted = sorted(reference.parent_columns)
        parents = (
            each for each in self._server.sources if self._server.has(each, *reference.parent)
        )
        if parent := next(
            (p for p in parents if sorted(map(str.lower, p.key.fields)) == wanted), None
        ):
            by = tuple(by[reference.parent_columns.index(f.lower())] for f in parent.key.fields)
        else:
            parent = self._watch(source, by, reference)
        shards = (shard_name(*reference.parent), table.shard) if source.gathers_tables else ("", "")
        if (key := ForeignKey(source.name, by, parent.name, *rules, *shards)) not in self.keys:
            self.keys.append(key)

    def _is_spelled_otherwise(self, table: Relation, reference: Reference) -> bool:
        """The database compares keys by their collation, and we by their bytes."""
        quoted = self._server.quoted
        pairs = [
            (quoted("c", ours), quoted("p", theirs))
            for ours, theirs in zip(reference.columns, reference.parent_columns, strict=True)
        ]
        same = " AND ".join(f"{ours} = {theirs}" for ours, theirs in pairs)
        unlike = " OR ".join(f"hex({ours}) != hex({theirs})" for ours, theirs in pairs)
        both = f"{self._server.scanned(table)} c JOIN {quoted(*reference.parent)} p"
        return self._is_listed(reference.parent) and bool(
            self._server.query(f"SELECT 1 FROM {both} ON {same} WHERE {unlike} LIMIT 1")
        )

    def _is_listed(self, place: TableName) -> bool:
        """It may have gone, or be hidden from this user."""
        return place in self._server.known_tables

    def _watch(
        self, source: SourceSchema, by: tuple[str, ...], reference: Reference
    ) -> SourceSchema:
        place, columns = reference.parent, list(reference.parent_columns)
        name = f"{'.'.join(place)} for {source.name} by {' '.join(by)}"
        types = {
            column: source.types[field].name for column, field in zip(columns, by, strict=True)
        }
        parent = SourceSchema(
            name, SourceSpec(key=columns, fields=types, timezone=source.options.timezone)
        )
        self.parents[place].append(parent)
        remedy = f"it cascades to {source.name} through {place[1]}, so declare that as a source"
        self._give_up_beyond(reference, remedy)
        return parent

    def _give_up(self, reference: Reference, remedy: str) -> None:
        if reference not in self._given_up:
            self._given_up.add(reference)
            self.untraceable[reference.parent] = remedy
            if reference.on_update != "restrict":
                self.guarded[reference.parent].update(reference.parent_columns)
            self._give_up_beyond(reference, remedy)

    def _give_up_beyond(self, reference: Reference, remedy: str) -> None:
        """The parent's own rows may go, or get new keys, with no trace in the binlog."""
        is_listed = self._is_listed(reference.parent)
        for further in self._server.references(*reference.parent) if is_listed else ():
            rekeys = further.on_update != "restrict" and {*further.columns} & {
                *reference.parent_columns
            }
            if further.on_delete == "cascade" or rekeys:
                self._give_up(further, remedy)
