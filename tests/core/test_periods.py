"""Calendar periods, top N, windows over tables, and baselines."""

import random
import statistics
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.helpers import append, stream, write
from tidemill import TidemillError, open_store
from tidemill.model.errors import InputError
from tidemill.model.periods import Periods, parse_length
from tidemill.model.times import now_ms, parse_time, time_text
from tidemill.testing import Sandbox, check_parity

HOUR, DAY = 3_600_000, 86_400_000
ORDERS = """
name: shop
shards: 4
sources:
  order: {key: id, fields: {id: int, store: int, cents: int, placed: int}}
"""
REVENUE = """
variables:
  hourly: {from: order, by: store, time: placed, window: 1h, values: {revenue: sum(cents)}}
"""


def order(id, store, cents, placed=0):
    return {"id": id, "store": store, "cents": cents, "placed": placed}


def shop(folder, text):
    return write(folder, job_yaml=ORDERS + text)


def ms(*parts, zone="Europe/Oslo"):
    return int(datetime(*parts, tzinfo=ZoneInfo(zone)).timestamp() * 1000)


@pytest.mark.parametrize(
    "zone", ["UTC", "Europe/Oslo", "America/Sao_Paulo", "Asia/Kathmandu", "America/Havana"]
)
def test_a_period_is_the_times_that_share_its_local_name(zone):
    names = {
        "1d": lambda local: local.date(),
        "week": lambda local: local.isocalendar()[:2],
        "month": lambda local: (local.year, local.month),
        "3 months": lambda local: (local.year, (local.month - 1) // 3),
        "1h": lambda local: (local.date(), local.hour, local.utcoffset()),
    }
    dice = random.Random(1)
    for length, name in names.items():
        periods = Periods.of(parse_length(length), zone)

        def named(time, name=name):
            moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=time)
            return name(moment.astimezone(ZoneInfo(zone)))

        for day in range(17_532, 17_897):  # each of 2018
            time = day * DAY + dice.randrange(6 * HOUR)
            start, end = periods.start(time), periods.end(time)
            assert named(start - 1) != named(start) == named(time) == named(end - 1) != named(end)
            assert periods.shift(end, -periods.length) == start


def test_totals_and_windows_go_by_the_local_calendar(tmp_path):
    text = """
totals:
  monthly: {from: order, time: placed, every: month, timezone: Europe/Oslo, values: {n: count}}
variables:
  daily: {from: order, time: placed, window: 1d, timezone: Europe/Oslo, values: {n: count}}
  trend: {values: {week_before: 'daily.ago("7d").n'}}
"""
    times = ms(2023, 3, 19, 23, 59), ms(2023, 3, 26), ms(2023, 3, 26, 23, 59), ms(2023, 4, 1)
    orders = [order(id, 1, 1, time) for id, time in enumerate(times)]
    with Sandbox(shop(tmp_path, text), order=orders) as site:
        site.advance()
        months = [(row["start"].timestamp() * 1000, row["n"]) for row in site.rows("monthly")]
        assert months == [(ms(2023, 3, 1), 3), (ms(2023, 4, 1), 1)]
        assert site.get("daily", ms(2023, 3, 27))["n"] == 2
        assert site.get("trend", ms(2023, 3, 27))["week_before"] == 1


def test_the_top_is_right_under_updates_and_deletes(tmp_path):
    text = """
tables:
  dearest:
    {row_per: order, key: store, top: 3, rank: cents - placed, fields: {
      id: int, store: int, cents: int, placed: int}}
chains: {order: {save: {use: put, input: order, table: dearest}}}
"""
    dice, rows = random.Random(1), {id: order(id, 1, id) for id in range(300)}
    with Sandbox(shop(tmp_path, text), order=rows.values()) as site:
        for _ in range(60):
            ranked = [row for row in rows.values() if row["store"] == 1 and row["cents"]]
            ranked.sort(key=lambda row: (row["cents"] - row["placed"], row["id"]), reverse=True)
            assert site.get("dearest", 1)["entries"] == ranked[:3]
            id = dice.choice(ranked[:5])["id"]
            if dice.random() < 0.3:
                site.delete("order", rows.pop(id)["id"])
            else:
                cents = dice.choice((None, 250, 290))
                rows[id] = order(id, dice.choice((1, 1, 2)), cents, dice.randrange(3))
                site.upsert("order", rows[id])


def test_a_rule_on_a_table_sees_a_fall_to_zero_and_follows_corrections(tmp_path):
    rule = "rules: {fell: {when: hourly.revenue < hourly.previous.revenue / 2}}"
    orders = [order(1, 7, 100, 0), order(2, 7, 90, HOUR)]
    with Sandbox(shop(tmp_path, REVENUE + rule), order=orders) as site:

        def alerts():
            site.advance(3 * HOUR)
            return [
                (row["end_ms"] // HOUR, row["values"]["hourly.revenue"])
                for row in site.rows("fell")
            ]

        assert alerts() == [(3, 0)]
        site.upsert("order", order(2, 7, 40, HOUR))
        assert alerts() == [(2, 40), (3, 0)]
        site.upsert("order", order(2, 7, 90, 2 * HOUR))
        assert alerts() == [(2, 0)]
        site.delete("order", 1)
        assert alerts() == []


def test_baselines_are_the_keys_own_past_and_all_keys_now(tmp_path):
    formula = """  usual:
    values:
      mean: mean(hourly.revenue, "5h")
      spread: spread(hourly.revenue, "5h")
      all: mean_of_all(hourly.revenue)
      apart: spread_of_all(hourly.revenue)
"""
    own, others = [10, 0, 14, 99], [3, 5, 8, 13, 21]
    orders = [order(hour, 0, cents, (10 + hour) * HOUR) for hour, cents in enumerate(own) if cents]
    orders += [order(100 + cents, cents, cents, 13 * HOUR) for cents in others]
    job = shop(tmp_path, REVENUE + formula)
    with Sandbox(job, order=orders) as site:
        site.advance()
        found = site.get("usual", 0, 14 * HOUR)
        assert (found["mean"], found["all"]) == (8, statistics.fmean([99, *others]))
        assert found["spread"] == pytest.approx(statistics.stdev(own[:3]))
        assert found["apart"] == pytest.approx(statistics.stdev([99, *others]))
        assert site.get("usual", 3, 14 * HOUR)["mean"] is None
    check_parity(job, {"order": orders}, histories=10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (REVENUE.replace("time: placed, ", ""), "name the `time` of order's rows"),
        (REVENUE.replace("1h", "month, every: 1d"), "times as long as `every`"),
        (REVENUE + "  f: {values: {x: mean(hourly.revenue)}}", r'write mean\(VARIABLE.x, "7d"\)'),
        (REVENUE + """  f: {values: {x: 'mean(hourly.revenue, "99d")'}}""", "1 to 400 windows"),
        (
            REVENUE + "  again: {from: hourly, window: 1d, values: {n: count}}",
            "follow from hourly, which has timers of its own",
        ),
        ("tables: {t: {row_per: order, key: id, top: 3, fields: {id: int}}}", "`top` and `rank`"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(TidemillError, match=cause):
        Sandbox(shop(tmp_path, text))


@pytest.mark.parametrize(
    "above",
    [
        "totals: {t: {from: order, time: placed, every: 1d, timezone: Europe/Oslo, %s}}",
        "folds: {t: {from: order, time: placed, gap: 5m, every: 1d, wait: 3h, %s}}",
    ],
)
def test_a_window_waits_until_the_tables_above_it_are_whole(tmp_path, above):
    text = f"""
{above % "values: {n: count}"}
variables: {{daily: {{from: t, window: 1d, values: {{n: sum(n)}}}}}}
rules: {{fell: {{when: daily.n < daily.previous.n / 2, send: log}}}}
receivers: {{log: {{url: "store://alerts"}}}}
"""
    with Sandbox(shop(tmp_path, text)) as site:
        for hour in range(24 * 5):
            site.upsert("order", order(hour, 1, 1, ms(2023, 1, 2) + hour * HOUR))
            site.advance(ms(2023, 1, 2) + hour * HOUR)
        assert len(site.rows("daily")) >= 4
        assert site.sent("log") == {}


def test_a_capture_tools_snapshot_sends_no_alerts(embedded, tmp_path):
    text = "rules: {fell: {when: hourly.revenue < hourly.previous.revenue / 2, send: log}}\n"
    job = shop(tmp_path / "job", REVENUE + text + 'receivers: {log: {url: "store://alerts"}}')
    source = {"table": "order", "file": "log.1", "pos": 4}
    append(log := tmp_path / "log", [{"op": "r", "after": order(1, 7, 9, HOUR), "source": source}])
    assert stream(job, embedded, log, processes=1)["alerts"] == 1
    with open_store(embedded) as store:
        assert not store.scan("alerts", b"", None, 1)


def test_times_as_people_write_them():
    for text in (
        *("2026-07-17 14:05", "2026/07/17 14:05", "17 Jul 2026 14:05", "July 17, 2026 14:05:00"),
        *("2026-07-17 14:05:00 UTC", "2026-07-17T16:05+02:00", " 1784297100000 "),
    ):
        assert time_text(parse_time(text)) == "2026-07-17T14:05:00Z", text
    assert parse_time("17 Jul 2026") == parse_time("2026-07-17") == parse_time("2026-07-17 0:00")
    assert parse_time("9:30") - parse_time("yesterday 9:30") == 86_400_000
    assert 0 <= now_ms() - 7_200_000 - parse_time("2h ago") + 1000 < 5000
    for text in (
        "",
        "07/08/2026",
        "soon",
        "25:00",
        "2026-13-01",
        "2h",
        "20261230",
        "1784297100",
        "9" * 5000,
    ):
        with pytest.raises(InputError, match="is not a time"):
            parse_time(text)
