"""A small shop whose job is changed: orders, their buyers and their lines."""

from copy import deepcopy
from json import dumps

from tests.support.helpers import append, full, stream, table, write
from tests.support.messages import change
from tests.support.shop import write_lines

JOB = {
    "name": "shop",
    "sources": {
        "buyer": {"key": "id", "fields": {"id": "int", "email": "str"}},
        "sale": {"key": "id", "fields": {"id": "int", "buyer_id": "int", "cents": "int"}},
    },
    "tables": {
        "sales": {"row_per": "sale", "fields": {"id": "int", "cents": "int", "who": "str"}},
        "buyers": {"row_per": "buyer", "fields": {"id": "int", "n": "int"}},
    },
    "chains": {
        "sale": {
            "by": {"use": "lookup", "input": "sale", "source": "buyer", "by": "buyer_id"},
            "row": {"use": "steps:sold", "input": ["sale", "by"]},
            "save": {"use": "put", "input": "row", "table": "sales"},
        },
        "buyer": {
            "row": {"use": "steps:bought", "input": "buyer"},
            "save": {"use": "put", "input": "row", "table": "buyers"},
        },
    },
}
STEPS = """
def sold(sale, buyer):
    return {"id": sale["id"], "cents": sale["cents"], "who": buyer and buyer["email"]}

def bought(buyer, sales=()):
    return {"id": buyer["id"], "n": len(sales)}
"""


class Site:
    """Edit `job` and `steps`, and `save` writes them. `rows` is the truth upstream."""

    def __init__(self, folder, store):
        self.folder, self.store, self.log, self.offset = folder, store, folder / "log", 4
        self.job, self.steps, self.path = deepcopy(JOB), STEPS, folder / "job"
        buyers = ({"id": id, "email": f"b{id}@example.org", "town": "Oslo"} for id in range(1, 21))
        sales = ({"id": id, "buyer_id": id % 20 + 1, "cents": id} for id in range(1, 101))
        self.rows = {"buyer": {r["id"]: r for r in buyers}, "sale": {r["id"]: r for r in sales}}
        self.log.touch()

    @property
    def args(self):
        return self.path, "--store", self.store

    def save(self):
        return write(self.path, job_yaml=dumps(self.job, indent=0), steps_py=self.steps)

    def snapshot(self, *names):
        folder = write(self.folder / f"{self.offset}{''.join(names)}")
        (folder / "_as_of").write_text(f"log.000001:{self.offset}")
        for name in names or self.rows:
            write_lines(folder / f"{name}.jsonl", self.rows[name].values())
        return folder

    def full(self):
        full(self.save(), self.store, self.snapshot())
        return self

    def write(self, name, id, is_logged=True, **fields):
        """With no fields, delete the row."""
        before, self.offset = self.rows[name].pop(id, None), self.offset + 10
        after = fields and self.rows[name].setdefault(id, {"id": id} | (before or {}) | fields)
        message = change("u" if after else "d", self.offset - 5, after or None, before, table=name)
        append(self.log, [message] * is_logged)

    def stream(self, **tuning):
        return stream(self.path, self.store, self.log, **tuning)

    def table(self, name, field):
        return {id: row[field] for id, row in table(self.path, self.store, name).items()}

    def show_town(self):
        self.job["sources"]["buyer"]["fields"]["town"] = "str"
        self.steps = self.steps.replace('["email"]', '["town"]')
        self.save()
