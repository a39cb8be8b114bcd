"""Made-up histories for the example jobs on events, and their right tables, worked out in SQL.

python -m tests.support.worlds JOB FOLDER SIZE writes one.
"""

import json
import random
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from tests.support.helpers import ROOT, table
from tests.support.shop import write_lines
from tidemill.model.times import to_ms

START = 1_700_000_040_000
MINUTE, DAY = 60_000, 86_400_000


class World:
    """`archive` is for `full`, and `feed` for `stream`, with repeats and a little disorder."""

    def __init__(self, folder, size, seed=1):
        self.dice, self.job = random.Random(seed), ROOT / "jobs" / type(self).__name__.lower()
        self.archive, self.feed = folder / "archive", folder / "feed"
        self.archive.mkdir(parents=True)
        self.feed.mkdir()
        self.rows, self.events, self.changes = {}, {}, []
        self.make(size)
        for name, rows in self.rows.items():
            write_lines(self.archive / f"{name}.jsonl", rows.values())
            (self.archive / "_as_of").write_text(f"log.1:{len(self.changes) + 1}\n")
        for name, events in self.events.items():
            events.sort(key=lambda event: event.get("arrived", event["time"]))
            write_lines(self.archive / f"{name}.jsonl", events)
            repeated = events + self.dice.sample(events, len(events) // 10)
            repeated.sort(key=lambda e: e.get("arrived", e["time"]) + self.dice.randrange(5000))
            write_lines(self.feed / f"{name}.jsonl", repeated)
        if self.changes:
            mixed = self.changes + self.dice.sample(self.changes, len(self.changes) // 10)
            write_lines(self.feed / "changes.jsonl", self.dice.sample(mixed, len(mixed)))
        self.expected = self._calculate()

    def change(self, name, key, row):
        rows = self.rows.setdefault(name, {})
        before = rows.pop(key, None)
        rows.update({key: row} if row else {})
        source = {"table": name, "file": "log.1", "pos": len(self.changes) + 1}
        op = "c" if not before else "u" if row else "d"
        self.changes.append({"op": op, "before": before, "after": row, "source": source})

    def arrive(self, name, event, time):
        """Most arrive in time. Some are late, some just on the edge, and some come twice."""
        delays = [self.dice.randrange(20_000)] * 12 + [MINUTE, MINUTE + 1, 5 * MINUTE]
        arrived = time + self.dice.choice(delays)
        again = [arrived + self.dice.randrange(1, 2 * MINUTE)] * (self.dice.random() < 0.1)
        for each in arrived, *again:
            self.events.setdefault(name, []).append(event | {"time": time, "arrived": each})

    def wrong(self, location):
        """Return, by table, some rows that only the store has and some that only SQL has."""
        found = {}
        for name, (columns, rows) in self.expected.items():
            stored = table(self.job, location, name).values()
            stored = {tuple(_plain(row[column]) for column in columns) for row in stored}
            if stored != rows:
                found[name] = [*stored - rows][:3], [*rows - stored][:3]
        return found

    def _calculate(self):
        with closing(sqlite3.connect(":memory:")) as db:
            listed = {name: list(rows.values()) for name, rows in self.rows.items()} | self.events
            for name, rows in listed.items():
                db.execute(f'create table "{name}" ({", ".join(rows[0])})')
                marks = ", ".join(f":{field}" for field in rows[0])
                db.executemany(f'insert into "{name}" values ({marks})', rows)
            db.executescript(self.SQL)
            cursors = {name: db.execute(f"select * from {name}") for name in self.TABLES}
            return {
                name: ([c[0] for c in rows.description], {tuple(map(_plain, r)) for r in rows})
                for name, rows in cursors.items()
            }


def _plain(value):
    if isinstance(value, datetime):
        return to_ms(value)
    if isinstance(value, Decimal | float):
        return round(float(value), 4)
    if isinstance(value, str) and value[0] in "[{":
        value = json.loads(value)
    if isinstance(value, dict):
        return tuple(sorted(zip(value, map(_plain, value.values()), strict=True)))
    return tuple(map(_plain, value)) if isinstance(value, list) else value


def _cooled(name, hits):
    """The first hit of each address, and then the first that comes half an hour after each."""
    return f"""
    create table {name}_hits as {hits};
    create table {name} as with recursive alerts(ip, end_ms) as (
      select ip, min(end_ms) from {name}_hits group by ip
      union all
      select ip, (select min(end_ms) from {name}_hits later
                   where later.ip = alerts.ip and later.end_ms >= alerts.end_ms + 1800000)
        from alerts where end_ms is not null
    ) select * from alerts where end_ms is not null;
    """


class Traffic(World):
    TABLES = "per_ip", "trend", "failing", "dropped", "request_late"
    SQL = """
    create table request_late as select id, arrived, ip from request where arrived - time > 60000;
    create table timely as select id, ip, user, status, time, min(arrived) as first
      from request group by id having first - time <= 60000;
    create table per_ip as
      select ip, (time / 60000 + column1) * 60000 as end_ms, count(*) as hits,
             count(distinct user) as users, count(*) filter (where status >= 500) as errors
        from timely, (values (1), (2), (3), (4), (5)) where ip is not null group by 1, 2;
    create index windows on per_ip (ip, end_ms);
    create table both_windows as
      select ip, k.end_ms, coalesce(now.hits, 0) as hits, now.errors, old.hits as before
        from (select ip, end_ms from per_ip union select ip, end_ms + 300000 from per_ip) k
        left join per_ip now using (ip, end_ms)
        left join (select ip, end_ms + 300000 as end_ms, hits from per_ip) old using (ip, end_ms);
    create table trend as
      select ip, end_ms, 1.0 * errors / hits as error_ratio, hits - before as change
        from both_windows;
    """
    SQL += _cooled(
        "failing",
        """select ip, end_ms from (
             select ip, end_ms, count(*) over (partition by ip order by end_ms
                                               range 599999 preceding) as recent
               from per_ip where errors * 5 > hits and hits >= 10) where recent >= 3""",
    )
    SQL += _cooled("dropped", "select * from both_windows where before >= 20 and hits * 4 < before")

    def make(self, size):
        minutes = min(80, size // 20)
        for number in range(size):
            minute = self.dice.randrange(minutes)
            ip = self.dice.choice([1, 1, 1, 2, 2, self.dice.randrange(3, 30), None])
            if ip == 2 and minute % 40 > 20:
                ip = 1
            bad = self.dice.random() < (0.4 if ip == 1 and minute % 50 > 8 else 0.03)
            request = {
                "id": f"r{number}",
                "ip": ip and f"10.0.0.{ip}",
                "user": self.dice.choice([None, *(f"user {n}" for n in range(12))]),
                "status": self.dice.choice((500, 503) if bad else (200, 200, 404, 499, None)),
            }
            offset = self.dice.choice([0, MINUTE - 1, *self.dice.sample(range(MINUTE), 8)])
            self.arrive("request", request, START + minute * MINUTE + offset)


class Orders(World):
    TABLES = "paid_order", "seller_day", "by_seller", "by_day", "seller_board", "unpaid"
    SQL = """
    create table payments as select order_id, amount, time, min(arrived) - time > 60000 as late
      from payment group by payment_id;
    create index paying on payments (order_id);
    create table paid_order as select order_id, seller_id, placed,
      (select total(amount) from payments p where p.order_id = o.order_id) as paid,
      (select total(amount) from refund r where r.order_id = o.order_id) as refunded from "order" o;
    create table sales as select seller_id, placed / 86400000 * 86400000 as start,
      paid - refunded as net from paid_order where paid > 0;
    create table seller_day as
      select seller_id, start, count(*) as orders, sum(net) as turnover from sales group by 1, 2;
    create table by_seller as
      select seller_id, count(*) as orders, sum(net) as turnover from sales group by 1;
    create table by_day as select start, count(distinct seller_id) as sellers,
      sum(net) as turnover from sales group by 1;
    create table seller_board as select seller_id, name, coalesce(orders, 0) as orders,
      coalesce(turnover, 0) as turnover from seller left join by_seller using (seller_id);
    create table unpaid as select order_id, placed + 900000 as end_ms from "order" o
      where not exists (select 1 from payments p where p.order_id = o.order_id and not late
                           and time between placed and placed + 900000);
    """

    def make(self, size):
        pick = self.dice.choice
        for seller in 1, 2, 3, 4, 2:
            self.change(
                "seller", seller, {"seller_id": seller, "name": f"Shop {len(self.changes)}"}
            )
        for key in range(size):
            placed, price = START + self.dice.randrange(2 * DAY), self.dice.randrange(9999) / 100
            order = {"order_id": key, "seller_id": pick((1, 1, 1, 1, 2, 3, 9)), "price": price}
            self.change("order", key, order := order | {"placed": placed})
            for part in range(pick((0, 1, 1, 1, 1, 2))):
                wait = pick((-1, 0, 40_000, 40_000, 40_000, 15 * MINUTE, 15 * MINUTE + 1))
                payment = {"payment_id": f"p{key}-{part}", "order_id": key, "amount": price}
                self.arrive("payment", payment, placed + wait)
            if key % 7 == 0:
                refund = {"refund_id": f"f{key}", "order_id": key, "amount": 1.05}
                self.events.setdefault("refund", []).append(refund | {"time": placed + DAY})
            if key % 5 == 0:
                moved = order | pick(({"seller_id": 3}, {"placed": placed - DAY}))
                self.change("order", key, pick((None, moved, moved)))


class Behaviour(World):
    TABLES = "recent", "profile", "active_users", "new_users"
    SQL = """
    create table kept as select * from click
      where time >= ((select max(time) from click) / 259200000 * 3 - 30) * 86400000;
    create table latest as select * from (
      select *, row_number() over (partition by user_id order by time desc, id desc) as place from (
        select *, row_number() over (partition by user_id, item_id order by time desc, id desc) as n
          from kept) where n = 1) where place <= 10 order by user_id, place;
    create table recent as select user_id, json_group_array(json_object(
      'user_id', user_id, 'item_id', item_id, 'time', time)) as entries from latest group by 1;
    create table weights as with recursive w(place, weight) as (
      select 1, 1.0 union all select place + 1, weight * 0.8 from w where place < 10
    ) select * from w;
    create table joined as select * from latest join item using (item_id) join weights using (place)
      order by user_id, place;
    create table shares as select user_id, category,
      sum(weight) / sum(sum(weight)) over (partition by user_id) as share
      from joined where category is not null group by 1, 2;
    create table profile as select user_id,
      (select json_group_array(title) from joined j where j.user_id = r.user_id) as titles,
      (select json_group_object(category, share) from shares s where s.user_id = r.user_id)
      as preference from recent r;
    create table active_users as select time / 86400000 * 86400000 as start,
      count(distinct user_id) as users, count(*) as clicks from click group by 1;
    create table new_users as select first / 86400000 * 86400000 as start, count(*) as users
      from (select min(time) as first from click group by user_id) group by 1;
    """
    DAYS = 5

    def make(self, size):
        pick = self.dice.choice
        for key in [*range(25), *self.dice.sample(range(25), 10)]:
            category = pick(("lamps", "desks", "rugs", None))
            item = {"item_id": key, "title": f"Item {len(self.changes)}", "category": category}
            self.change("item", key, None if len(self.changes) == 30 else item)
        for number in range(size):
            time = START + number * self.DAYS * DAY // size // 3_600_000 * 3_600_000
            user = pick((1, self.dice.randrange(2 + number // 4)))
            click = {"id": f"c{number}", "user_id": user, "item_id": self.dice.randrange(27)}
            self.events.setdefault("click", []).append(click | {"time": time})


WORLDS = {kind.__name__.lower(): kind for kind in (Traffic, Orders, Behaviour)}

if __name__ == "__main__":
    WORLDS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
