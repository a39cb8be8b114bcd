"""A source and a sink over SQLite, as a package outside Tidemill would write them.

ledger://PATH reads a table `ledger (position, name, id, record)`, in which a null record is a
delete. shelf://PATH keeps each row, or each alert, in a table `shelf`.
"""

import json
import sqlite3
import time
from contextlib import closing, contextmanager
from functools import partial

from pydantic import BaseModel

from tidemill import Feed, Sink, Source


def connect(url):
    return sqlite3.connect(url.partition("://")[2], timeout=30)


class LedgerFeed(Feed):
    def open(self):
        self.db, self.at = connect(self.input.location), int(self.saved() or 0)

    def read(self, limit):
        query = "select * from ledger where position > ? order by position limit ?"
        entries = self.db.execute(query, (self.at, min(limit, self.params["page"]))).fetchall()
        if not entries:
            time.sleep(0.05)
            return None if self.input.until_idle else self.batch([])
        items = [
            self.upsert(name, json.loads(record), at)
            if record
            else self.delete(name, {"id": id}, at)
            for at, name, id, record in entries
        ]
        self.at = entries[-1][0]
        return self.batch(items, partial(self.save, str(self.at)))

    def close(self):
        self.db.close()


class Ledger(Source):
    class Params(BaseModel, extra="forbid"):
        page: int = 500

    feed = LedgerFeed

    @contextmanager
    def snapshot(self):
        with closing(connect(self.input.location)) as db:
            [(last,)] = db.execute("select coalesce(max(position), 0) from ledger")
        yield last + 1

    def rows(self, source, cursor=None):
        query = "select record, max(position) from ledger where name = ? group by id"
        with closing(connect(self.input.location)) as db:
            yield from (json.loads(r) for r, _ in db.execute(query, [source.upstream]) if r)


class Shelf(Sink):
    def open(self):
        self.db = connect(self.url)
        self.db.execute("create table if not exists shelf (id primary key, ticket, record)")

    def write(self, updates):
        # A deleted row stays, with its ticket, to turn older updates away.
        statement = """insert into shelf values (?, ?, ?) on conflict (id) do update
            set ticket = excluded.ticket, record = excluded.record where excluded.ticket > ticket"""
        rows = ((u.id, u.ticket, u.record and json.dumps(u.record, default=str)) for u in updates)
        with self.db:
            self.db.executemany(statement, rows)

    def close(self):
        self.db.close()
