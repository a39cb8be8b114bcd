"""The routes behind the console's lists, against the same rows sorted in Python."""

import random
from contextlib import closing

import pytest

from tests.support.helpers import table, write
from tidemill import Worker, load_job
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME
from tidemill.operations.serve import alerts
from tidemill.operations.serve.series import VariableReader
from tidemill.operations.serve.service import Service
from tidemill.operations.serve.tables import TableReader

JOB = """
name: door
sources: {visit: {id: id, time: time, fields: {id: int, time: int, ip: str}}}
variables:
  per_ip: {from: visit, by: ip, window: 1s, values: {hits: count}, salt: SALT}
  everyone: {from: visit, window: 1s, values: {hits: count}, salt: SALT}
rules: {busy: {when: 1 < per_ip.hits and per_ip.hits < threshold, threshold: 9, salt: SALT}}
"""
START = 1_700_000_000_000
SECONDS = {
    "a": range(300),
    "a|b": range(0, 400, 3),
    "ab": [5],
    "": [3],
    "b": [*range(70), 90_000],
    "茶": [7],
}


@pytest.fixture(scope="module", params=[0, 3])
def door(request, tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("door"), random.Random(1)
    text = JOB.replace(", salt: SALT", f", salt: {request.param}" * bool(request.param))
    job, location = load_job(write(folder, job_yaml=text)), str(folder / "store")
    times = [(ip, START + 1000 * second) for ip in SECONDS for second in SECONDS[ip]]
    with closing(Service(job, location, 60, Tuning())) as service:
        with Worker(job, service.state.store) as worker:
            for n, (ip, time) in enumerate([*times, ("old", 5000), ("old", 19_000)]):
                for again in range(chance.randint(1, 2)):
                    worker.emit("visit", {"id": 2 * n + again, "time": time, "ip": ip})
        yield service, {name: list(table(job, location, name).values()) for name in job.tables}


def all_pages(read):
    rows, cursor = read(None)
    while cursor:
        more, cursor = read(cursor)
        rows += more
    return rows


def test_a_search_gives_each_row_once_whatever_its_salt(door):
    service, rows = door
    reader = TableReader(service, service.state.job.tables["per_ip"])
    found = all_pages(lambda cursor: reader.search("a", cursor, 40))
    assert sorted(map(str, found)) == sorted(str(r) for r in rows["per_ip"] if r["ip"][:1] == "a")
    [row], _ = reader.search("a|14 Nov 2023 22:13:25", None, 40)
    assert (row["ip"], row["end_ms"]) == ("a", START + 5000)


def test_each_keys_latest_window(door):
    service, rows = door
    latest = {row["ip"]: row for row in sorted(rows["per_ip"], key=lambda row: row["end_ms"])}
    reader = VariableReader(service, service.state.job.nodes["per_ip"])
    found = all_pages(lambda cursor: reader.keys("", cursor, 2))
    assert len(found) == len(latest) and {row["ip"]: row for row in found} == latest
    assert reader.latest("a") == latest["a"] and reader.latest("nobody") is None
    everyone = VariableReader(service, service.state.job.nodes["everyone"])
    assert everyone.latest(None) == max(rows["everyone"], key=lambda row: row["end_ms"])


def test_a_series_has_its_thresholds_and_alerts(door):
    service, _ = door
    reader = VariableReader(service, service.state.job.nodes["per_ip"])
    found = reader.series("a", START + 10_000, START + 29_000)
    ends = list(range(START + 10_000, START + 30_000, 1000))
    assert [row["end_ms"] for row in found.rows] == ends
    assert found.alerts == {"busy": [row["end_ms"] for row in found.rows if row["hits"] > 1]}
    assert {each.points[0] for each in found.thresholds} == {1, 9}
    assert [row["end_ms"] for row in reader.series("old", 0, None).rows] == [6000, 20_000]


def test_alerts_are_counted_and_paged_from_the_newest(door, monkeypatch):
    service, rows = door
    listed, always = alerts.Alerts(service), (0, END_OF_TIME)
    pages = [listed.page("busy", "", always, at, 100) for at in range(0, len(rows["busy"]), 100)]
    ends = [row["end_ms"] for page in pages for row in page.rows]
    assert len(pages) > 2 and {page.count for page in pages} == {len(rows["busy"])}
    assert ends == sorted((row["end_ms"] for row in rows["busy"]), reverse=True)
    monkeypatch.setattr(alerts, "MAX_LISTED", 100)
    assert not alerts.Alerts(service).page("busy", "", always, 0, 1).is_whole
    of_b = alerts.Alerts(service).page("busy", "b|", always, 0, 1)
    assert of_b.is_whole and of_b.count == sum(row["ip"] == "b" for row in rows["busy"])
