"""The parts of the shop's jobs that go by time and order, and their right tables in plain Python.

An order's `cents` serve as its time, so that any update may move it, or make it late.
Nothing here imports Tidemill.
"""

import statistics
from collections import defaultdict
from datetime import datetime, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

FEATURES = "top", "history", "running", "fold", "sessions", "sequences", "revenue"
FAR = 4_102_444_800_000
GAP, WITHIN, PERIOD = 15, 30, 10
OSLO = ZoneInfo("Europe/Oslo")
FRIDAY, TICK = 1_679_659_200_000, 3_600_000
"""Orders are placed over the four days in which Oslo's clocks went forward in 2023."""


def digest(state, orders, *, factor):
    """The job's fold. Its rows show the order of the events, and come and go as they move."""
    text = (state or "") + "".join(f"{o['id']}:{o['cents'] * factor} " for o in orders) + "|"
    return text, [{"name": "all", "text": text}, {"name": f"p{orders[-1]['p']}", "text": text}]


def add(job, features, factor):
    has, ints = features.__contains__, lambda *names: dict.fromkeys(names, "int")
    steps, order = job["chains"]["order"], ints("id", "seller_id", "cents", "p")
    orders = {"from": "order", "by": "seller_id", "time": "cents"}
    folded = orders | {"every": f"{PERIOD}ms"}

    def table(name, inputs, fields, **values):
        steps[f"{name}_made"] = {"use": "compute", "input": ["order", *inputs], "set": values}
        steps[f"{name}_slim"] = {"use": "select", "input": f"{name}_made", "fields": [*fields]}
        steps[f"{name}_save"] = {"use": "put", "input": f"{name}_slim", "table": name}
        job["tables"][name] = {"row_per": "order", "fields": fields}

    if has("top"):
        steps["owned"] = {"use": "filter", "input": "order", "where": "seller_id > 0"}
        steps["best"] = {"use": "put", "input": "owned", "table": "best"}
        job["tables"]["best"] = {"row_per": "order", "key": "seller_id", "fields": order}
        job["tables"]["best"] |= {"top": 2, "rank": "cents % 7 - p", "order": "lowest"}
    if has("history"):
        stock = {"key": "id", "time": "at", "history": "forever"}
        job["sources"]["stock"] = stock | {"fields": ints("id", "seller_id", "units", "at")}
        steps["at"] = {"use": "compute", "input": "order", "set": {"at": f"{FAR} if p else cents"}}
        then = {"input": "at", "source": "stock", "by": "seller_id", "as_of": "at"}
        steps["one"] = then | {"use": "lookup"}
        steps["many"] = then | {"use": "children", "of": "seller_id"}
        fields, listed = ints("id", "units") | {"held": "json"}, "[s['units'] for s in many]"
        table("stocked", ["one", "many"], fields, units="one['units']", held=listed)
    if has("running"):
        values = {"sum": f"sum(cents * {factor})"}
        job["totals"]["running"] = orders | {"values": values, "checkpoint": f"{PERIOD}ms"}
        steps["sofar"] = {"use": "lookup", "input": "order", "source": "running"}
        steps["sofar"] |= {"by": "seller_id", "as_of": "cents"}
        table("before", ["sofar"], ints("id", "earlier"), earlier="sofar['sum']")
    if has("fold"):
        job["folds"]["digest"] = folded | {
            "use": f"{__name__}:digest",
            "key": ["seller_id", "name"],
        }
        job["folds"]["digest"]["fields"] = {"seller_id": "int", "name": "str", "text": "str"}
        job["folds"]["digest"] |= {"params": {"factor": factor}} | (
            {"wait": "1s"} if has("top") else {}
        )
    if has("sessions"):
        job["folds"]["visits"] = folded | {
            "gap": f"{GAP * factor}ms",
            "every": f"{PERIOD * factor}ms",
        }
    if has("sequences"):
        roles = {"first": "p == 0", "then": "p == 1", "within": f"{WITHIN}ms"}
        job["folds"]["pairs"] = folded | roles
    if has("revenue"):
        fields = ints("id", "seller_id", "cents", "placed")
        table("placed", [], fields, placed=f"{FRIDAY} + cents * {TICK}")
        job["variables"]["day"] = {"from": "placed", "by": "seller_id", "time": "placed"}
        job["variables"]["day"] |= {"window": "1d", "timezone": "Europe/Oslo"}
        job["variables"]["day"]["values"] = {"sum": f"sum(cents * {factor})"}
        compared = {"now": "day.sum", "own": 'mean(day.sum, "2d")', "all": "mean_of_all(day.sum)"}
        job["variables"]["compared"] = {"values": compared}


def expected(features, factor, orders, stock_log):
    has, tables, sellers = features.__contains__, {}, defaultdict(list)
    for order in sorted(orders, key=lambda order: (order["cents"], order["id"])):
        sellers[order["seller_id"]].append(order)
    sellers.pop(None, None)

    def by_seller(rows_of, *more):
        return [{"seller_id": id} | r for id, sold in sellers.items() for r in rows_of(sold, *more)]

    if has("top"):
        tables["best"] = by_seller(_best)
    if has("history"):
        tables["stocked"] = [_stocked(order, stock_log) for order in orders]
    if has("running"):
        tables["before"] = [
            {"id": order["id"], "earlier": factor * sum(earlier) if earlier else None}
            for order in orders
            for sold in [sellers.get(order["seller_id"], ())]
            for earlier in [[each["cents"] for each in sold if each["cents"] < order["cents"]]]
        ]
    if has("fold"):
        tables["digest"] = by_seller(_digests, factor)
    if has("sessions"):
        tables["visits"] = by_seller(_visits, GAP * factor)
    if has("sequences"):
        tables["pairs"] = by_seller(_pairs)
    if has("revenue"):
        tables |= _revenue(sellers, factor)
    return tables


def _best(sold):
    ranked = [order for order in sold if order["p"] is not None]
    ranked.sort(key=lambda order: (order["cents"] % 7 - order["p"], order["id"]))
    return [{"entries": ranked[:2]}] if ranked else []


def _stocked(order, log):
    time, versions = FAR if order["p"] else order["cents"], defaultdict(dict)
    for change in log:
        if row := change["after"]:
            versions[row["id"]][row["at"]] = row
        elif change["source"]["ts_ms"] <= time:
            versions[change["before"]["id"]].clear()
    held = {id: [its[at] for at in sorted(its) if at <= time] for id, its in versions.items()}
    rows = {id: held[id][-1] for id in sorted(held) if held[id]}
    return {
        "id": order["id"],
        "units": rows.get(order["seller_id"], {}).get("units"),
        "held": [row["units"] for row in rows.values() if row["seller_id"] == order["seller_id"]],
    }


def _digests(sold, factor):
    state, rows = None, {}
    for _, batch in groupby(sold, lambda order: order["cents"] // PERIOD):
        state, given = digest(state, list(batch), factor=factor)
        rows |= {row["name"]: row for row in given}
    return rows.values()


def _visits(sold, gap):
    visits = []
    for time in (order["cents"] for order in sold):
        if not visits or time - visits[-1]["end"] > gap:
            visits.append({"start": time, "events": 0})
        visits[-1] |= {"end": time, "events": visits[-1]["events"] + 1}
    return visits


def _pairs(sold):
    for at, first in enumerate(sold):
        then = next((order for order in sold[at + 1 :] if order["p"] == 1), None)
        if first["p"] == 0 and then and then["cents"] - first["cents"] <= WITHIN:
            times = {"start": first["cents"], "end": then["cents"]}
            yield {"id": first["id"], "then_id": then["id"]} | times


def _revenue(sellers, factor):
    def end_of(day):
        return (
            int(datetime.combine(day + timedelta(1), datetime.min.time(), OSLO).timestamp()) * 1000
        )

    sums = defaultdict(int)
    for id, sold in sellers.items():
        for order in sold:
            day = datetime.fromtimestamp((FRIDAY + order["cents"] * TICK) / 1000, OSLO).date()
            sums[id, day] += order["cents"] * factor
    sums, compared = dict(sums), []
    for id, day in {(id, day + timedelta(n)) for id, day in sums for n in range(3)}:
        first, second = (sums.get((id, day - timedelta(n))) for n in (2, 1))
        own = [first, second or 0] if first else [second] if second else []
        everyone = [total for (_, other), total in sums.items() if other == day]
        means = {
            n: statistics.fmean(v) if v else None for n, v in (("own", own), ("all", everyone))
        }
        compared.append(
            {"seller_id": id, "end_ms": end_of(day), "now": sums.get((id, day), 0)} | means
        )
    days = [{"seller_id": id, "end_ms": end_of(day), "sum": n} for (id, day), n in sums.items()]
    return {"day": days, "compared": compared}
