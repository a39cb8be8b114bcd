"""A small shop, the jobs that may be written for it, and their right tables in plain Python.

Nothing here imports Tidemill.
"""

import json
from collections import defaultdict
from typing import NamedTuple

from tests.simulation import timely

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
KEEP, WAIT, LATENESS = 3 * DAY, MINUTE, 10_000
YEAR_2100 = 4_102_444_800_000
FEATURES = "lookup", "children", "parts", "layer", "newest", "clicks", "windows", "absence"
FEATURES += "cascade", "shards", "receivers"
FEATURES += tuple(timely.FEATURES)
SIZES = {"seller": 3, "order": 4, "line": 4, "stock": 2}
BINLOG = "shop-bin.000005"


class Version(NamedTuple):
    """One state of a job's files."""

    features: frozenset
    factor: int = 1
    """A change of logic."""
    region: bool = False
    """A field that the mirrors must hold."""
    total: str = "plain"
    """`plain`, `counted`, or `none` for a job without it."""
    lines: str = "joined"
    """`joined`, `mirrored` for a job with no index of them, or `none` without the source."""
    field: str = "name"
    """What the job calls the column `name` of a seller."""
    sends: bool = True
    """False for a job that has left its receivers out."""
    epoch: int = 0
    name: str = "shop"

    def __str__(self):
        changed = [
            f"{n}={v}" for n, v in self._asdict().items() if v != self._field_defaults.get(n, v)
        ]
        return f"version({', '.join(changed)})"

    @property
    def has_events(self):
        return bool(self.features & {"clicks", "windows", "absence"})

    @property
    def sent_tables(self):
        """Each has a receiver of its own name."""
        tables = ["wide", *["parts"] * ("parts" in self.features)]
        tables += ["sales"] * (self.total != "none") + ["clicks"] * ("clicks" in self.features)
        return tables if self.sends and "receivers" in self.features else []

    def text(self):
        """JSON is YAML too."""
        job = defaultdict(dict, name=self.name, epoch=self.epoch, shards=2)
        self._add_orders(job)
        timely.add(job, self.features, self.factor)
        if self.has_events:
            self._add_events(job)
        for name in self.sent_tables:
            job["totals" if name == "sales" else "tables"][name]["send"] = name
            job["receivers"][name] = {"url": f"simulated://{name}"}
        return json.dumps(job)

    def _add_orders(self, job):
        has, ints = self.features.__contains__, lambda *names: dict.fromkeys(names, "int")
        seller = {"id": "int", self.field: "str"} | ({"region": "str"} if self.region else {})
        job["sources"] = {
            "seller": {"key": "id", "fields": seller, "from": {self.field: "name"}},
            "order": {"key": "id", "fields": ints("id", "seller_id", "cents", "p")},
            "line": {"key": "id", "fields": ints("id", "order_id"), "on_truncate": "delete"},
        }
        if has("cascade"):
            job["sources"]["line"]["foreign_keys"] = [{"by": "order_id", "source": "order"}]
        if self.lines == "none":
            del job["sources"]["line"]
        if has("shards"):
            job["sources"]["order"]["table"] = "order_*"
        fields, made = ints("id", "seller_id", "cents", "p"), {"cents": f"cents * {self.factor}"}
        job["chains"]["order"] = steps = {}
        if has("lookup"):
            steps["s"] = {"use": "lookup", "input": "order", "source": "seller", "by": "seller_id"}
            for field in "name", *["region"] * self.region:
                fields[field], made[field] = "str", f"s['{field}']"
            made["name"] = f"s['{self.field}']"
        if has("children") and self.lines == "joined":
            steps["ls"] = {"use": "children", "input": "order", "source": "line", "by": "order_id"}
            fields["lines"], made["lines"] = "int", "len(ls)"
        steps["made"] = {"use": "compute", "input": ["order", *steps], "set": made}
        steps["save"] = {"use": "put", "input": "made", "table": "wide"}
        job["tables"]["wide"] = {"row_per": "order", "fields": fields}
        if has("parts"):
            listed = {"part": "[1, 2, 3][: (cents or 0) % 4]"}
            steps["listed"] = {"use": "compute", "input": "order", "set": listed}
            steps["each"] = {"use": "explode", "input": "listed", "field": "part"}
            steps["slim"] = {"use": "select", "input": "each", "fields": ["id", "part"]}
            steps["split"] = {"use": "put", "input": "slim", "table": "parts"}
            job["tables"]["parts"] = {"row_per": "order", "key": ["id", "part"]}
            job["tables"]["parts"]["fields"] = ints("id", "part")
        if has("newest"):
            steps["sold"] = {"use": "filter", "input": "order", "where": "seller_id > 0"}
            steps["rank"] = {"use": "put", "input": "sold", "table": "dearest"}
            job["tables"]["dearest"] = {"row_per": "order", "key": "seller_id", "time": "cents"}
            job["tables"]["dearest"] |= {"newest": 2, "fields": job["sources"]["order"]["fields"]}
        if self.total != "none":
            values = {"revenue": "sum(cents)", "kinds": 'distinct("%02d" % p)'}
            values |= {"n": "count"} if self.total == "counted" else {}
            source = "wide" if has("layer") else "order"
            job["totals"]["sales"] = {"from": source, "by": "seller_id", "values": values}

    def _add_events(self, job):
        fields = dict.fromkeys(("id", "at", "page"), "int")
        events = {"id": "id", "time": "at", "lateness": "10s", "keep": "3d", "fields": fields}
        job["sources"] |= {"click": events, "reply": events}
        count = {"from": "click", "by": "page", "values": {"n": "count"}}
        if "clicks" in self.features:
            job["tables"]["clicks"] = {"row_per": "click", "fields": fields}
            job["chains"]["click"] = {"save": {"use": "put", "input": "click", "table": "clicks"}}
            job["totals"]["daily"] = count | {"every": "1d"}
        if "windows" in self.features:
            job["variables"]["hourly"] = count | {"window": "2h", "every": "1h"}
        if "absence" in self.features:
            rule = {"after": "click", "expect": "reply", "by": "id", "within": "1m", "send": "log"}
            job["rules"]["ignored"], job["receivers"]["log"] = rule, {"url": "simulated://"}


class Shop:
    """The truth upstream. Its log goes to two inputs, so that workers race and see repeats."""

    def __init__(self, features):
        self.features = features
        self.rows = {table: {} for table in SIZES}
        self.events = {"click": [], "reply": []}
        self.inputs = {"0": [], "1": []}
        self.offset = 4
        self.stock_log = []

    def made_up(self, dice, table, id):
        row, number = {"id": id}, dice.randint
        if table == "seller":
            return row | {"name": dice.choice("abc"), "region": dice.choice("ns")}
        if table == "stock":
            return row | {"seller_id": number(1, 2), "units": number(0, 9), "at": 9 * number(1, 9)}
        if table == "line":
            return row | {"order_id": number(1, SIZES["order"])}
        seller = dice.choice([None, *[*range(1, SIZES["seller"] + 1)] * 3])
        return row | {"seller_id": seller, "cents": number(1, 99), "p": dice.choice((0, 1, None))}

    def change(self, dice, now_ms, inputs):
        stock = ["stock"] * 3 * ("history" in self.features)
        table = dice.choice(("seller", "order", "order", "order", "line", "line", *stock))
        id = dice.randint(1, SIZES[table])
        row = None if dice.random() < 0.2 else self.made_up(dice, table, id)
        self.write(table, id, row, now_ms, inputs)

    def write(self, table, id, row, now_ms, inputs):
        before = self.rows[table].pop(id, None)
        if row:
            self.rows[table][id] = row
        if before and not row and table == "order" and "cascade" in self.features:
            self.rows["line"] = {n: r for n, r in self.rows["line"].items() if r["order_id"] != id}
        old, new = (each and self._shard(table, each) for each in (before, row))
        if old and new and old != new:
            self._log(new, {"op": "c", "after": row}, now_ms, inputs)
            self._log(old, {"op": "d", "before": before}, now_ms, inputs)
        elif row or before:
            change = {"op": "u" if row else "d", "before": before, "after": row}
            self._log(old or new, change, now_ms, inputs)

    def _shard(self, table, row):
        """An order moves when its price changes, unless its lines would take that for a delete."""
        if table != "order" or "shards" not in self.features:
            return table
        return f"order_{row['id' if 'cascade' in self.features else 'cents'] % 2}"

    def truncate(self, now_ms, inputs):
        self.rows["line"].clear()
        self._log("line", {"op": "t"}, now_ms, inputs)

    def emit(self, source, event, is_streamed=True):
        self.events[source].append(event)
        if is_streamed:
            self.inputs["0"].append((source, json.dumps(event).encode()))

    def write_snapshot(self, folder, version):
        folder.mkdir()
        tables = {name: rows.values() for name, rows in self.rows.items()}
        for name, rows in (tables | (self.events if version.has_events else {})).items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "_changes.jsonl").write_text(
            "".join(json.dumps(c) + "\n" for c in self.stock_log)
        )
        return f"{BINLOG}:{self.offset}"

    def _log(self, table, change, now_ms, inputs):
        source = {
            "db": "shop",
            "table": table,
            "file": BINLOG,
            "pos": self.offset,
            "row": 0,
            "server_id": 1,
        }
        self.offset += 10
        message = change | {"source": source | {"ts_ms": now_ms}}
        self.stock_log += [message] * (table == "stock")
        for name in inputs:
            self.inputs[name].append(("", json.dumps(message).encode()))


def expected(version, rows, events, now_ms, stock_log=()):
    """Return each table as a list of rows."""
    tables = _of_orders(version, rows)
    tables |= timely.expected(version.features, version.factor, rows["order"].values(), stock_log)
    return tables | _of_events(version, events, now_ms) if version.has_events else tables


def _of_orders(version, rows):
    has, orders, wide = version.features.__contains__, list(rows["order"].values()), []
    for order in orders:
        wide.append(row := order | {"cents": order["cents"] * version.factor})
        if has("lookup"):
            seller = rows["seller"].get(order["seller_id"], {})
            row |= {field: seller.get(field) for field in ("name", *["region"] * version.region)}
        if has("children") and version.lines == "joined":
            row["lines"] = sum(line["order_id"] == order["id"] for line in rows["line"].values())
    tables = {"wide": wide}
    if has("parts"):
        tables["parts"] = [
            {"id": o["id"], "part": n + 1} for o in orders for n in range(o["cents"] % 4)
        ]
    if has("newest"):
        ranked = sorted(orders, key=lambda order: (order["cents"], order["id"]), reverse=True)
        sellers = _grouped(ranked, lambda order: order["seller_id"]).items()
        tables["dearest"] = [{"seller_id": id, "entries": sold[:2]} for id, sold in sellers]
    if version.total != "none":
        tables["sales"] = [
            {"seller_id": id, "revenue": sum(order["cents"] for order in sold)}
            | {"kinds": len({order["p"] for order in sold} - {None})}
            | ({"n": len(sold)} if version.total == "counted" else {})
            for id, sold in _grouped(
                wide if has("layer") else orders, lambda o: o["seller_id"]
            ).items()
        ]
    return tables


def _of_events(version, events, now_ms):
    has, clicks, tables = version.features.__contains__, events["click"], {}
    # As docs/concepts/events.md has it: in tenths of `keep`, and in whole periods of any total.
    latest = max(
        (e["at"] for each in events.values() for e in each if e["at"] <= now_ms), default=0
    )
    horizon = latest - latest % (KEEP // 10) - KEEP
    horizon -= horizon % DAY if has("clicks") else 0
    kept = [click for click in clicks if click["at"] >= horizon]
    if has("clicks"):
        days = _grouped(clicks, lambda click: (click["page"], click["at"] // DAY * DAY))
        tables["clicks"] = kept
        tables["daily"] = [{"page": p, "start": day, "n": len(c)} for (p, day), c in days.items()]
    if has("windows"):
        ends = [(c["page"], (c["at"] // HOUR + n) * HOUR) for c in clicks for n in (1, 2)]
        tables["hourly"] = [
            {"page": page, "end_ms": end, "n": ends.count((page, end))}
            for page, end in set(ends)
            if end + LATENESS <= now_ms
        ]
    if has("absence"):
        answered = {reply["id"] for reply in events["reply"]}
        waits = ({"id": c["id"], "end_ms": c["at"] + WAIT} for c in kept if c["id"] not in answered)
        tables["ignored"] = [wait for wait in waits if wait["end_ms"] + LATENESS < now_ms]
    return tables


def _grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    groups.pop(None, None)
    return groups
