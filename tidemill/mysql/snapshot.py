"""Copy the sources into a snapshot folder, as they were at one position in the binlog."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tidemill.errors import InputError
from tidemill.job.schemas import Source
from tidemill.mysql.server import Server, log_end, quoted
from tidemill.mysql.values import ENCODER, spell
from tidemill.protocol.state import State
from tidemill.stream.feed import Input

ROWS_PER_RANGE = 10_000

log = logging.getLogger("tidemill")


def copy(input: Input, state: State, folder: Path) -> Iterator[Counter[str]]:
    """Yield the figures so far after each range of keys."""
    server, sources = Server(input, state), state.job.captured.values()
    rows = dict.fromkeys(state.job.captured, 0)
    with server.connect() as cursor:
        server.check(cursor)
        for source in sources:
            _check_table(server, cursor, source)
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        # For this moment, no change to the sources is in the binlog but not yet visible.
        with server.connect() as lock:
            tables = {f"{quoted(*server.table(source))} READ" for source in sources}
            lock.execute(f"LOCK TABLES {', '.join(sorted(tables))}")
            cursor.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
            (folder / "_as_of").write_text("{}:{}".format(*log_end(lock)))
        for source in sources:
            with (folder / f"{source.name}.jsonl").open("wb") as file:
                for page in _ranges(server, cursor, source):
                    file.write(ENCODER.encode_lines(page))
                    rows[source.name] += len(page)
                    yield Counter(copied=sum(rows.values()))
    (folder / "_counts.json").write_bytes(msgspec.json.encode(rows))


def _ranges(server: Server, cursor: Any, source: Source) -> Iterator[list[dict[str, Any]]]:
    columns = server.columns(cursor, source)
    # The text of a FLOAT has lost digits. ENUMs and SETs sort by number, but compare as text.
    values = [quoted(name) + " + 0e0" * kind.startswith("float") for name, kind in columns.values()]
    keys = [
        quoted(name) + " + 0" * kind.startswith(("enum", "set", "bit", "float"))
        for name, kind in map(columns.__getitem__, source.key.fields)
    ]
    select = f"SELECT {', '.join(values + keys)} FROM {quoted(*server.table(source))}"
    where = "TRUE"
    while cursor.execute(
        f"{select} WHERE {where} ORDER BY {', '.join(keys)} LIMIT {ROWS_PER_RANGE}"
    ):
        rows = cursor.fetchall()
        yield [
            {f: spell(v, columns[f][1]) for f, v in zip(columns, row, strict=False)} for row in rows
        ]
        # Spelled out, since a comparison of tuples would not use the index.
        last = [cursor.mogrify("%s", [value]) for value in rows[-1][len(values) :]]
        where = "FALSE"
        for key, value in zip(keys[::-1], last[::-1], strict=True):
            where = f"({key} > {value} OR {key} = {value} AND {where})"


def _check_table(server: Server, cursor: Any, source: Source) -> None:
    server.columns(cursor, source)
    table = server.table(source)
    cursor.execute(
        "SELECT transactions FROM information_schema.tables JOIN information_schema.engines"
        " USING (engine) WHERE table_schema = %s AND table_name = %s",
        table,
    )
    if cursor.fetchone() != ("YES",):
        raise InputError(
            f"{server.name}: {source.upstream} is a view, or has no transactions; use InnoDB"
        )
    cursor.execute(
        "SELECT constraint_name FROM information_schema.referential_constraints"
        " WHERE constraint_schema = %s AND table_name = %s"
        " AND CONCAT(update_rule, delete_rule) REGEXP 'CASCADE|SET'",
        table,
    )
    for (name,) in cursor.fetchall():
        log.warning(
            "the binlog omits what the foreign key %s cascades to %s: only a dump sees it",
            name,
            source.upstream,
        )
