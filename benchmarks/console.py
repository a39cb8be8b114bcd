"""How soon each page of the console is drawn, in a browser, on a large store in HBase."""

import json
import time
from collections.abc import Iterator

from playwright.sync_api import Page

from benchmarks.catalog import Bench
from benchmarks.measure import Result, fresh
from tests.support.browser import browsing, submit
from tests.support.helpers import CONTROL, full, served, write

JOB = """
name: door
sources:
  visit: {id: id, time: time, fields: {id: int, time: int, ip: str}}
  member: {key: id, fields: {id: int, name: str}}
tables:
  members: {row_per: member, fields: {id: int, name: str}}
chains:
  member: {save: {use: put, input: member, table: members}}
variables:
  per_ip: {from: visit, by: ip, window: 1m, values: {hits: count}}
rules:
  busy: {when: per_ip.hits > threshold, threshold: 1}
"""
START, WINDOWS = 1_700_000_040_000, 1000


def console(bench: Bench) -> Iterator[Result]:
    """A table and a variable have ten rows each for each item, and one window in 100 alerts."""
    rows, folder = 10 * bench.items, bench.folder / "door"
    job, archive, keys = write(folder, job_yaml=JOB), folder / "archive", rows // WINDOWS
    write(archive, member_csv="id,name\n" + "".join(f"{n},member {n}\n" for n in range(rows)))
    with (archive / "visit.jsonl").open("w") as file:
        for n in range(rows):
            visit = {"time": START + 60_000 * (n // keys), "ip": f"10.{n % keys}"}
            for again in range(1 + _alerts(n)):
                print(json.dumps({"id": 2 * n + again} | visit), file=file)
    alerts = sum(map(_alerts, range(rows)))
    pages = {
        "jobs": "Jobs in this store",
        "overview": "A full ended",
        "browse": "members",
        "browse?table=members": "member 10",
        "browse?table=members&starts=777": "member 777",
        "browse?table=per_ip": "The latest window of each key",
        "browse?table=per_ip&key=10.7": "Windows",
        "alerts": f"{alerts:,} alerts of busy",
        f"alerts?offset={alerts - 25}": f"of {alerts:,}",
        "alerts?starts=10.7|": f"{sum(map(_alerts, range(7, rows, keys)))} alert",
        "explain?table=members&key=777": "The stored row is right",
        "explain?table=per_ip&key=10.7": "The stored row is right",
        "letters": "No record has been passed by",
        "edit": "Variables and rules of version",
        "run": "Started from this server",
        "history": "went live",
        "api": "/rules/{rule}/alerts",
    }
    with fresh("HBase") as store:
        full(job, store, archive, "log.1:4")
        with served(job, store, control=CONTROL) as ask, browsing() as page:
            page.goto(f"{ask.url}/#run")
            submit(page, "Unlock", token=CONTROL)
            for address, text in pages.items():
                times = [_drawn(page, f"{ask.url}/#{address}", text) for _ in range(bench.runs)]
                yield Result(
                    f"`#{address.replace('|', '')}` / one second", max(times), 1000, "ms", 1
                )


def _alerts(window: int) -> bool:
    """One in a hundred, spread over all keys."""
    return window % 101 == 0 or window % 10_000 == 1


def _drawn(page: Page, url: str, text: str) -> float:
    """Load it afresh, scripts and all, and return the milliseconds until it shows the text."""
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(url)
    shows = "text => document.querySelector('main').textContent.includes(text)"
    while not page.evaluate(shows, text):
        assert time.perf_counter() < started + 30, page.inner_text("body")
        time.sleep(0.01)
    return 1000 * (time.perf_counter() - started)
