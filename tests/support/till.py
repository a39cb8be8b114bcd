"""A till's payments: the smallest job that has a table, a lookup and a total."""

import json
import threading

from tests.support.helpers import append, table, write
from tests.support.shop import write_lines
from tidemill.model.times import now_ms

JOB = """
name: till
sources:
  payment: {key: id, fields: {id: int, seller: int, cents: int}}
tables:
  paid: {row_per: payment, fields: {id: int, seller: int, cents: int}}
chains:
  payment:
    made: {use: compute, input: payment, set: {cents: cents * 1}}
    save: {use: put, input: made, table: paid}
totals:
  sales: {from: payment, by: seller, values: {revenue: sum(cents)}}
"""
DOUBLED = "cents * 1", "cents * 2"
WITH_NOTE = "seller: int", "seller: int, note: str"
WITHOUT_TOTAL = JOB[JOB.index("totals:") :], ""


def job(folder, *edits):
    text = JOB
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return write(folder, job_yaml=text)


def payment(id, cents=10, seller=1):
    return {"id": id, "seller": seller, "cents": cents, "note": "n"}


def snapshot(folder, ids, cents=10, counted=None):
    write(folder, _counts_json=json.dumps({"payment": counted or len(ids)}))
    write_lines(folder / "payment.jsonl", (payment(id, cents) for id in ids))
    return folder


def log(path, offset, *rows, file="log.000001", **source):
    """Add the changes that give these rows, from that offset of the binlog on."""
    source = {"table": "payment", "file": file, "ts_ms": now_ms(), "server_id": 1} | source
    sources = (source | {"pos": offset + n} for n in range(len(rows)))
    append(path, ({"op": "u", "after": r, "source": s} for r, s in zip(rows, sources, strict=True)))
    return path


def cents(folder, location):
    return {id: row["cents"] for id, row in table(folder, location, "paid").items()}


def revenues(folder, location):
    return {id: row["revenue"] for id, row in table(folder, location, "sales").items()}


class Suspending:
    """A store that suspends the first thread to put a row whose key begins in a given way."""

    def __init__(self, store, start):
        self._store, self._start = store, start
        self.is_suspended, self.may_go_on = threading.Event(), threading.Event()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def put(self, table, rows):
        if not self.is_suspended.is_set() and any(key.startswith(self._start) for key in rows):
            self.is_suspended.set()
            assert self.may_go_on.wait(60)
        self._store.put(table, rows)
