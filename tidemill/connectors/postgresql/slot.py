"""The job's replication slot and publication. The slot holds the WAL that is not yet confirmed."""

import json
import logging
import uuid

from tidemill.connectors.postgresql.server import Server
from tidemill.core.database import ANOTHER_DUMP
from tidemill.model.change import parse_position
from tidemill.model.errors import InputError
from tidemill.state.layout import SLOT
from tidemill.state.state import State

log = logging.getLogger("tidemill")


class Slot:
    def __init__(self, server: Server, state: State) -> None:
        self._server, self._state = server, state
        self._note = SLOT.numbered(server.upstream.epoch, server.upstream.name)
        self.publication = server.publication
        self.name = state.noted(self._note) or ""

    def confirmed(self) -> int | None:
        """Return the LSN from which the slot can give changes, or None if it is lost."""
        found = self._server.query(
            f"SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE {self._ours}"
            " AND wal_status IS DISTINCT FROM 'lost' AND confirmed_flush_lsn IS NOT NULL"
        )
        return parse_position(found[0][0], "lsn")[1] if found else None

    def make_sure(self) -> None:
        """For a dump, before it takes its position. The publication must be the older."""
        server = self._server
        if not server.query(f"SELECT 1 FROM pg_publication WHERE {self._published}"):
            self._alter(f"CREATE PUBLICATION {server.quoted(self.publication)}")
        for table in self._unpublished(roots=True):
            self._alter(
                f"ALTER PUBLICATION {server.quoted(self.publication)} ADD TABLE ONLY {table}"
            )
        self.check_publication()
        if self.confirmed() is None:
            server.query(
                f"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                f" WHERE {self._ours}"
            )
            self.name = self.name or self._earlier_name() or f"{server.stem}_{uuid.uuid4().hex[:8]}"
            self._state.note(self._note, self.name)
            if self.confirmed() is None:
                self._create()

    def check_publication(self) -> None:
        server, name = self._server, self.publication
        whole = "pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot"
        if not server.query(f"SELECT 1 FROM pg_publication WHERE {self._published} AND {whole}"):
            raise InputError(
                f"{server.name}: the publication {name} has gone, leaves some kind of change out, "
                f"or has publish_via_partition_root: put that right, and {ANOTHER_DUMP}"
            )
        for table in self._unpublished(roots=False):
            raise InputError(
                f"{server.name}: {table} is not wholly in the publication {name}: {ANOTHER_DUMP}"
            )

    @property
    def _ours(self) -> str:
        return f"slot_name = {self._server.literal(self.name)}"

    @property
    def _published(self) -> str:
        return f"pubname = {self._server.literal(self.publication)}"

    def _earlier_name(self) -> str | None:
        """After a new epoch on the same server, the old slot would hold its WAL for ever."""
        upstream = self._server.upstream
        notes = (SLOT.numbered(epoch, upstream.name) for epoch in reversed(range(upstream.epoch)))
        return next(filter(None, map(self._state.noted, notes)), None)

    def _create(self) -> None:
        log.warning(
            "%s: making the slot %s, which waits for open transactions, and then holds WAL until a "
            "stream reads it. If Debezium feeds this job, drop it, and set `slot: false` in the "
            "profile's `postgresql`",
            self._server.name,
            self.name,
        )
        name = self._server.literal(self.name)
        self._server.query(f"SELECT pg_create_logical_replication_slot({name}, 'pgoutput')")

    def _unpublished(self, roots: bool) -> list[str]:
        """Return the tables of which a partition, some rows or a declared column is left out."""
        server, lacking = self._server, list[tuple[str, str]]()
        listed = server.query(
            "SELECT schemaname, tablename, to_jsonb(p) ->> 'attnames' FROM pg_publication_tables p"
            f" WHERE {self._published} AND to_jsonb(p) ->> 'rowfilter' IS NULL"
        )
        columns = {(schema, name): json.loads((of or "[]").lower()) for schema, name, of in listed}
        for source in server.sources:
            published = {
                leaf
                for leaf, names in columns.items()
                # Before version 15 there are no lists of columns.
                if not names or source.types.keys() <= set(map(source.field_of, names))
            }
            tables = ((table.database, table.name) for table in server.tables[source.name])
            lacking += (t for t in tables if not published >= set(server.leaves(*t).values()))
        if roots:  # with which the partitions that are yet to be made are published too
            lacking = [server.root_of(*table) for table in lacking]
        return [server.quoted(*table) for table in dict.fromkeys(lacking)]

    def _alter(self, statement: str) -> None:
        try:
            self._server.query(statement)
        except InputError as error:
            raise InputError(f"{error}. Have the tables' owner run: {statement}") from None
