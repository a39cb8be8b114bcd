"""Take each table's fields, key and foreign keys from a database."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from tidemill.core.database import Database, open_database
from tidemill.core.feed import Input
from tidemill.model.errors import InputError
from tidemill.model.job import Job
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec
from tidemill.model.upstreams import Upstream
from tidemill.operations.draft.survey import Surveyed, source_name
from tidemill.state.state import State
from tidemill.stores.memory import MemoryStore

ROWS = 200

log = logging.getLogger("tidemill")


def survey_database(url: str) -> tuple[list[Surveyed], str]:
    """Also returns the job's `versions`."""
    job = Job(
        Path(), "", "", 0, {}, {}, {}, "", {}, frozenset(), upstreams={"": Upstream("", "", 0)}
    )
    with closing(open_database(Input(url), State(job, MemoryStore()))) as database:
        found = [each for each in database.catalog() if database.has(_named(each[1]), *each)]
        found = [each for each in found if not database.is_partition(*each)]
        names = {each: _free_name(each, found) for each in found}
        tables = [_surveyed(database, each, names) for each in found]
        if not (usable := [each for each in tables if each]):
            raise InputError(f"{database.name} has no table with a primary key in {url}")
        return usable, database.position_kind


def _surveyed(
    database: Database, place: tuple[str, str], names: dict[tuple[str, str], str]
) -> Surveyed | None:
    try:
        table = database.describe(*place)
    except InputError as error:
        log.warning("left out: %s", error)
        return None
    columns = table.columns
    fields = {column.name: database.field_type(column) for column in columns.values()}
    fields = {name: kind for name, kind in fields.items() if kind}
    if not (key := next(([columns[n].name for n in index] for index in table.unique), None)):
        log.warning("left out: %s has no primary key", table.shard)
        return None
    source = SourceSchema(names[place], SourceSpec(key=key, fields=fields))
    rows = []
    for page, _ in database.pages(source, table, [], [], ROWS):
        for record in page:
            with suppress(InputError):  # `full` will name it, and its remedy
                rows.append(source.read(record))
        if len(page) == ROWS:
            break
    references = {
        columns[each.columns[0]].name: names[each.parent]
        for each in table.references
        if len(each.columns) == 1 and each.parent in names
        if [each.parent_columns] == database.describe(*each.parent).unique[:1]
    }
    is_bare = names[place] == source_name(table.name)
    file = table.name if is_bare else ".".join(place)
    return Surveyed(names[place], file, fields, key, rows, references)


def _named(table: str) -> SourceSchema:
    return SourceSchema(table, SourceSpec(key=["id"], fields={"id": "int"}))


def _free_name(place: tuple[str, str], found: list[tuple[str, str]]) -> str:
    is_repeated = sum(name.lower() == place[1].lower() for _, name in found) > 1
    return source_name("_".join(place) if is_repeated else place[1])
