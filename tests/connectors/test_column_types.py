"""A value gives the same cell by every way in, or a refusal that names its column."""

from contextlib import closing

import pytest

from tests.support import columns
from tests.support.helpers import copying, eventually, full, stream, table
from tests.support.upstream import MARIADB, MYSQL_8, MYSQL_9, POSTGRES, Debezium, database
from tidemill import TidemillError

pytestmark = pytest.mark.services
VALUES = {
    MARIADB: columns.MYSQL + columns.MARIADB_ONLY,
    MYSQL_8: columns.MYSQL + columns.MYSQL_ONLY,
    MYSQL_9: columns.MYSQL + columns.MYSQL_ONLY + columns.MYSQL_9_ONLY,
    POSTGRES: columns.POSTGRES,
}


def create(db):
    if db.port == POSTGRES:
        db(f"{columns.POSTGRES_TYPES}; set timezone = 'Europe/Oslo'")
    else:
        db("set time_zone = '+02:00', sql_mode = ''")
    listed = ", ".join(f"c{n} {value[0]}" for n, value in enumerate(VALUES[db.port]))
    db(f"create table t (ID int primary key, {listed})")


def insert(db, id):
    db(f"insert into t values ({id}, {', '.join(value[2] for value in VALUES[db.port])})")


def job_for(folder, port, numbers, options=""):
    fields = ", ".join(f"c{n}: {VALUES[port][n][1]}" for n in numbers)
    top = "versions: lsn" if port == POSTGRES else ""
    return copying(folder, f"{{id: int, {fields}}}", source=f"infinity: clamp, {options}", top=top)


def differences(port, row):
    pairs = ((VALUES[port][int(name[1:])], value) for name, value in row.items() if name != "id")
    return [(*case[:3], found) for case, found in pairs if repr(found) != repr(case[3])]


@pytest.mark.parametrize("port", VALUES)
def test_the_snapshot_and_our_log_reader(port, embedded, tmp_path):
    job = job_for(tmp_path, port, range(len(VALUES[port])))
    with closing(database(port)) as db:
        create(db)
        insert(db, 1)
        full(job, embedded, db.url)
        insert(db, 2)
        stream(job, embedded, db.url)
    rows = table(job, embedded)
    assert {id: differences(port, rows[id]) for id in (1, 2)} == {1: [], 2: []}


def told(port, number):
    """Return the options that docs/how-to/kafka.md asks for, where there are no schemas."""
    column, field, *_ = VALUES[port][number]
    kinds = {"bit": "bit", "time": "time"}
    kind = kinds.get(column.replace("(", " ").split()[0]) if field != "bool" else None
    return "decimals: base64, " + (f"encodings: {{c{number}: {kind}}}" if kind else "")


@pytest.mark.parametrize("has_schemas", [True, False])
@pytest.mark.parametrize("port", [MYSQL_8, pytest.param(MYSQL_9, marks=pytest.mark.slow), POSTGRES])
def test_real_debezium(port, has_schemas, tmp_path):
    with closing(database(port)) as db:
        create(db)
        with Debezium(db, has_schemas) as debezium:
            insert(db, 1)
            [message] = eventually(lambda: debezium.messages("t"))
    (tmp_path / "log").write_bytes(message)
    wrong, refused = [], {}
    for number, case in enumerate(VALUES[port]):
        job = job_for(
            tmp_path / f"{number}", port, [number], "" if has_schemas else told(port, number)
        )
        try:
            stream(job, str(job / "store"), tmp_path / "log", processes=1)
            wrong += differences(port, table(job, str(job / "store"))[1])
        except TidemillError as error:
            assert f"field 'c{number}'" in str(error)
            refused[case[0]] = str(error)
    assert [case[2] for case in wrong] == misread(port, has_schemas)
    assert list(refused) == ["point"] * (port == POSTGRES) + ["vector(1)"] * (port == MYSQL_9)


def misread(port, has_schemas):
    """Return the literals that Debezium itself spoils. docs/how-to/kafka.md lists them."""
    if port == POSTGRES:
        return ["'{1.50}'"]  # a snapshot with `slot: false` refuses its column
    decimal_as_text = [] if has_schemas else ["0.00000000000000000012"]
    return [*decimal_as_text, "x'81'", r"'a\\b,c'", *(case[2] for case in columns.MYSQL_ONLY)]
