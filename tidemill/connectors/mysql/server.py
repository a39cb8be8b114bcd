"""A connection to the database, and what Tidemill needs to be true of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import pymysql

from tidemill.core.feed import Input
from tidemill.model.errors import InputError, unknown
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import expand
from tidemill.state.layout import MYSQL_SERVER
from tidemill.state.state import State

FORM = "mysql://USER@HOST:PORT/DATABASE, with the password in MYSQL_PWD"
NEEDED = {
    "log_bin": "ON",
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_metadata": "FULL",  # names the columns as they were, whatever was altered since
    # Not every server has these.
    "log_bin_compress": "OFF",
    "binlog_transaction_compression": "OFF",
    "binlog_row_value_options": "",
}


class Server:
    def __init__(self, input: Input, state: State) -> None:
        self._state = state
        try:
            url = urlsplit(input.location)
            port = url.port or 3306
        except ValueError:
            raise InputError(f"a database is spelled {FORM}") from None
        if url.password is not None or not (url.hostname and url.path[1:]):
            raise InputError(f"a database is spelled {FORM}")
        if url.query or url.fragment:
            raise InputError(
                "a mysql:// URL takes no query: put its options in the profile's `mysql` section"
            )
        if state.job.position_kind != "binlog":
            raise InputError("a job that reads MySQL needs `versions: binlog`")
        self.name = f"MySQL at {url.hostname}:{port}"
        self.database = unquote(url.path[1:])
        self.settings: dict[str, Any] = {
            "host": url.hostname,
            "port": port,
            "user": unquote(url.username or "") or None,
            "password": os.environ.get("MYSQL_PWD", "").encode(),
            "charset": "utf8mb4",
            # A full buffer stops the reading. Were the server to hang up on that, as it does after
            # a minute, a large transaction would start again for ever.
            "init_command": "SET time_zone = '+00:00', lock_wait_timeout = 10, sql_mode = '', "
            "net_write_timeout = 3600",
            "read_timeout": 600,
            **expand(input.settings),
        }

    @contextmanager
    def connect(self) -> Iterator[Any]:
        """Open a cursor. The server's errors in the block become ours."""
        try:
            with pymysql.connect(**self.settings, autocommit=True) as connection:
                yield connection.cursor()
        except pymysql.MySQLError as error:
            raise InputError(f"{self.name}: {error.args[-1]}") from error

    def table(self, source: SourceSchema) -> tuple[str, str]:
        database, _, table = source.upstream.rpartition(".")
        return database or self.database, table

    def check(self, cursor: Any) -> None:
        """Raise unless the binlog will tell all, and is the one that the store's positions mean."""
        cursor.execute("SHOW GLOBAL VARIABLES")
        variables = {"binlog_row_metadata": "missing", **dict(cursor.fetchall())}
        if wrong := [
            f"{name} is {variables[name]}: set it to {value or repr(value)}"
            for name, value in NEEDED.items()
            if variables.get(name, value).upper() != value
        ]:
            raise InputError("\n".join(f"{self.name}: {problem}" for problem in wrong))

        job, log = self._state.job, os.path.basename(variables["log_bin_basename"])  # noqa: PTH119
        found = f"server {variables.get('server_uuid') or variables['server_id']} ({log})"
        known, release = (
            self._state.noted(note := MYSQL_SERVER.numbered(job.epoch)),
            self._state.stored(),
        )
        # A dump that was refused binds its epoch to no server.
        if not (known and release and release.epoch >= job.epoch):
            self._state.note(note, found)
        elif known != found:
            raise failover(f"{self.name} is {found}, but the job followed {known}", job.epoch)

    def columns(self, cursor: Any, source: SourceSchema) -> dict[str, tuple[str, str]]:
        """Return the column's own name and its type for each field."""
        cursor.execute(
            "SELECT column_name, column_type FROM information_schema.columns"
            " WHERE table_schema = %s AND table_name = %s",
            self.table(source),
        )
        found = {name.lower(): (name, kind) for name, kind in cursor.fetchall()}
        if not found:
            raise InputError("{} shows no table {}.{}".format(self.name, *self.table(source)))
        for field in source.types:
            if field.lower() not in found:
                raise InputError(
                    f"{self.name}: {unknown(f'column in {source.upstream}', field, found)}"
                )
        return {field: found[field.lower()] for field in source.types}


def log_end(cursor: Any) -> tuple[str, int]:
    try:
        cursor.execute("SHOW MASTER STATUS")
    except pymysql.ProgrammingError:
        cursor.execute("SHOW BINARY LOG STATUS")  # its name since MySQL 8.4
    file, offset, *_ = cursor.fetchone()
    return file, offset


def no_events(source: str) -> str:
    return (
        f"mysql:// reads tables, and {source} is a source of events or is polled: give it a `key`, "
        "read it with `poll`, or use files or Kafka"
    )


def failover(what: str, epoch: int) -> InputError:
    return InputError(f"{what}: set `epoch: {epoch + 1}` in the job, and run `tidemill full`")


def quoted(*names: str) -> str:
    return ".".join("`{}`".format(name.replace("`", "``")) for name in names)
