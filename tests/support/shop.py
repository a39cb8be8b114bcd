"""A made-up shop for the catalog job: its history, and its right table, worked out in SQL.

python -m tests.support.shop FOLDER ITEMS CHANGES writes one history.
"""

import json
import random
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

FIELDS = {
    "item": ("id", "seller_id", "category_id", "title", "price_cents", "status"),
    "sku": ("id", "item_id", "colour", "stock"),
    "seller": ("id", "name", "country"),
    "category": ("id", "name", "parent_id"),
}
WORDS = ("oak", "wool", "crème", "lamp", "kettle", "茶杯", '12"', "mug, tall", "kid's", "desk")
COLOURS = ("red", "green", "blue", "black", "white", None)
WEIGHTS = 400, 570, 28, 2
"""How often a change is to each table."""
TOP_CATEGORIES = 4
CHANGES_PER_BINLOG = 500
FIRST_SECOND = 1_600_000_000

# The + takes the type away, without which SQLite would not use the index.
REFERENCE = """
select item.id, title, price_cents, seller.name, seller.country,
       coalesce(branch.name || ' > ', '') || leaf.name,
       (select count(*) from sku where item_id = +item.id),
       (select coalesce(sum(stock), 0) from sku where item_id = +item.id),
       (select json_group_array(distinct colour) from sku
         where item_id = +item.id and stock > 0 and colour is not null)
  from item
  left join seller on seller.id = seller_id
  left join category leaf on leaf.id = category_id
  left join category branch on branch.id = leaf.parent_id
 where status = 'on_sale'
"""
COLUMNS = ("id", "title", "price_cents", "seller_name", "seller_country", "category_path")
COLUMNS += ("sku_count", "stock", "colours")


class Event(NamedTuple):
    number: int
    table: str
    before: dict | None
    after: dict | None

    @property
    def op(self):
        return "c" if not self.before else "u" if self.after else "d"

    def debezium(self):
        file, offset = binlog(self.number)
        source = {"db": "shop", "table": self.table, "file": file, "pos": offset, "row": 0}
        # A statement that waited for a lock carries an older time than the one before it.
        source["ts_ms"] = 1000 * (self.second - 3 * (self.number % 17 == 0))
        return {"op": self.op, "before": self.before, "after": self.after, "source": source}

    def postgres(self):
        source = {"db": "shop", "schema": "public", "table": self.table, "lsn": 100 + self.number}
        before = {"id": self.before["id"]} if self.before and self.old.keys() & {"id"} else None
        return {"op": self.op, "before": before, "after": self.after, "source": source}

    def canal(self):
        def text(row):
            return [{name: None if value is None else str(value) for name, value in row.items()}]

        message = {"database": "shop", "table": self.table, "type": self.kind.upper()}
        message |= {"data": text(self.after or self.before), "es": 1000 * self.second}
        return message | {"isDdl": False, "old": text(self.old) if self.op == "u" else None}

    def maxwell(self):
        message = {"database": "shop", "table": self.table, "type": self.kind, "ts": self.second}
        message |= {"position": "{}:{}".format(*binlog(self.number)), "commit": True}
        message["data"] = self.after or self.before
        return message | ({"old": self.old} if self.op == "u" else {})

    @property
    def kind(self):
        return {"c": "insert", "u": "update", "d": "delete"}[self.op]

    @property
    def second(self):
        return FIRST_SECOND + self.number // 50

    @property
    def old(self):
        after = self.after or {}
        return {name: v for name, v in (self.before or {}).items() if after.get(name, ...) != v}


def binlog(number):
    return f"shop-bin.{1 + number // CHANGES_PER_BINLOG:06}", 4 + number % CHANGES_PER_BINLOG * 90


class Shop:
    def __init__(self, items, seed=1):
        self.random = random.Random(seed)
        self.sizes = {"item": items, "sku": 3 * items, "seller": 2 + items // 50}
        self.sizes["category"] = TOP_CATEGORIES + 2 + items // 200
        self.tables = {
            table: {key: self._row(table, key) for key in range(1, size + 1)}
            for table, size in self.sizes.items()
        }
        self.events = 0

    def change(self, weights=WEIGHTS):
        """Insert, update, delete or rekey one row."""
        [table] = self.random.choices(list(FIELDS), weights)
        rows, key, dice = self.tables[table], self._key(table), self.random.random()
        before, after = rows.pop(key, None), self._row(table, key)
        if before and dice < 0.06:
            after = None
        elif before and dice < 0.15 and (free := self._key(table)) not in rows:
            after = before | {"id": free}
        elif before:
            field = self.random.choice(FIELDS[table][1:])
            after = before | {field: after[field]}
        if after:
            rows[after["id"]] = after
        self.events += 1
        return Event(self.events - 1, table, before, after)

    def touch(self, weights=WEIGHTS):
        """Update a column that the job does not declare."""
        [table] = self.random.choices(list(FIELDS), weights)
        while not (row := self.tables[table].get(self._key(table))):
            pass
        self.events += 1
        return Event(self.events - 1, table, row | {"views": 0}, row | {"views": self.events})

    def snapshot(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for table, rows in self.tables.items():
            write_lines(folder / f"{table}.jsonl", rows.values())
        (folder / "_as_of").write_text("{}:{}\n".format(*binlog(self.events)))
        return folder

    def expected(self):
        with closing(sqlite3.connect(":memory:")) as db:
            for table, fields in FIELDS.items():
                db.execute(f"create table {table} (id integer primary key, {','.join(fields[1:])})")
                marks = ",".join(f":{field}" for field in fields)
                db.executemany(f"insert into {table} values ({marks})", self.tables[table].values())
            db.execute("create index children on sku (item_id)")
            rows = [dict(zip(COLUMNS, row, strict=True)) for row in db.execute(REFERENCE)]
        for row in rows:
            row["title"] = " ".join(row["title"].split())
            row["colours"] = sorted(json.loads(row["colours"]))
        return {row["id"]: row for row in rows}

    def _key(self, table):
        """Some keys have no row, so that lookups miss and children come before parents."""
        return self.random.randint(1, self.sizes[table] + 1 + self.sizes[table] // 10)

    def _row(self, table, key):
        pick, number = self.random.choice, self.random.randint
        if table == "item":
            title = pick((" ", "  ", "\t", " \n")).join(self.random.sample(WORDS, 3))
            status = pick(["on_sale"] * 5 + ["sold_out"])
            values = self._key("seller"), self._key("category"), title, number(99, 99_999), status
        elif table == "sku":
            values = self._key("item"), pick(COLOURS), max(0, number(-10, 40))
        elif table == "seller":
            values = f"Shop {number(1, 9999)}", pick(("DE", "NO", "JP", "BR", None))
        else:
            parent = number(1, TOP_CATEGORIES) if key > TOP_CATEGORIES else None
            values = f"Aisle {number(1, 999)}", parent
        return dict(zip(FIELDS[table], (key, *values), strict=True))


class History:
    """A snapshot, the changes after it, and the snapshot after those, in a folder."""

    def __init__(self, folder, items, changes, seed=1):
        self.shop = shop = Shop(items, seed)
        self.snapshot, self.before = shop.snapshot(folder / "snapshot"), shop.expected()
        self.events = [shop.change() for _ in range(changes)]
        self.final, self.after = shop.snapshot(folder / "final"), shop.expected()
        self.mixed = mixed = self.events + shop.random.sample(self.events, changes // 5)
        shop.random.shuffle(mixed)
        self.shuffled = write_lines(folder / "changes-shuffled.jsonl", map(Event.debezium, mixed))


def write_lines(path, records):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path


if __name__ == "__main__":
    History(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
