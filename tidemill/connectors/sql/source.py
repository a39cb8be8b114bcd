"""A query, as a polled source."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sql

from tidemill.core.source import Source
from tidemill.formats.lines import respelled
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema


class Query(Source):
    def rows(self, source: SourceSchema, cursor: Any = None) -> Iterator[Record]:
        spec, url = source.options.poll, self.input.location
        if not (spec and spec.query):
            raise InputError("a database needs a `query`")
        query = sql.text(spec.query)
        if isinstance(cursor, datetime) and url.startswith("sqlite"):
            cursor = cursor.replace(tzinfo=None).isoformat(" ")  # as text, so add no .000000
        if spec.cursor:
            query = query.bindparams(sql.bindparam("cursor", cursor))
        with (
            sql.create_engine(url, poolclass=sql.NullPool).connect() as connection,
            connection.execution_options(stream_results=True).execute(query) as result,
        ):
            found = respelled(source, dict.fromkeys(result.keys()))
            for field in set(source.declared) - found.keys():
                raise InputError(unknown("column", field, found))
            yield from map(dict, result.mappings())
