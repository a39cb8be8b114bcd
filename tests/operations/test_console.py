"""Watching a job in the console, in a real browser."""

import json
import os
import re
import signal
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    PHONE,
    browsing,
    card,
    downloaded,
    go,
    see,
    submit,
)
from tests.support.helpers import (
    CATALOG,
    CONTROL,
    ROOT,
    append,
    catalog_with,
    driver,
    full,
    run,
    served,
    streaming,
    write,
)
from tests.support.shop import Event
from tests.support.upstream import Postgres
from tidemill import Worker, load_job, open_store
from tidemill.model.errors import Stopped
from tidemill.runtime import passes

pytestmark = pytest.mark.services
TRAFFIC = ROOT / "jobs" / "traffic"


@pytest.fixture
def page():
    with browsing() as page:
        yield page


def explain(page, key):
    submit(page, "Explain", key=key)


def test_every_page_of_an_empty_store(page, embedded):
    with served(TRAFFIC, embedded, control=CONTROL) as ask:
        page.goto(f"{ask.url}/#run")
        submit(page, "Unlock", token=CONTROL)
        for tab, text in {
            "Run": "The profile names no streams",
            "Jobs": "Jobs in this store",
            "Overview": "No stream has run",
            "Alerts": "It has not fired",
            "Explain": "Give a row's key",
            "Dead letters": "No record",
            "Edit": "holds no version of this job yet",
            "History": "Nothing has been run",
            "Browse": "per_ip",
        }.items():
            go(page, tab)
            see(page, text, f"empty-{tab.split()[0].lower()}")
            expect(page.locator("#problems")).to_contain_text("holds nothing of this job yet")
        page.get_by_role("link", name="per_ip").click()
        see(page, "It has no rows", "empty-variable")


def test_a_job_from_a_stopped_dump_to_a_killed_stream(page, embedded, history, tmp_path):
    item = {"id": 9999, "seller_id": 1, "category_id": 5, "title": MARKUP + "x" * 300}
    item |= {"price_cents": 1, "status": "on_sale"}
    log, job = tmp_path / "log.jsonl", catalog_with(tmp_path / "job", "", "")
    with served(job, embedded) as ask:
        page.goto(f"{ask.url}/#overview")
        with driver(job, embedded) as each, pytest.raises(Stopped):
            each.show = lambda *_: each.stop.set()
            passes.full(each, str(history.snapshot))
        see(page, "full: load pass", "dump-stopped")
        full(job, embedded, history.snapshot)
        see(page, f"{len(history.before)} rows written", "dump-finished")
        expect(card(page, "Dump")).to_contain_text("finished A full ended at")
        thin = write(tmp_path / "thin", **{f"{n}_jsonl": "" for n in load_job(job).sources})
        run("full", job, "--store", embedded, "--input", thin, "--as-of", "log.2:4", status=1)
        see(page, "refused A full has changed nothing", "dump-refused")

        log.write_text("")
        with streaming(job, embedded, log, "--error-budget", 300) as process:
            append(log, map(Event.debezium, [*history.events, Event(9999, "item", None, item)]))
            expect(page.locator(".graph .slow")).to_have_count(1)
            expect(page.locator("#health")).to_have_text("healthy")
            see(page, "log.jsonl:1501", "overview")
            expect(page.locator(".graph .upstream")).to_contain_text("lag ")
            clock = page.locator(".chart text", has_text="UTC").first.text_content()
            assert clock[:4] in {
                time.strftime("%H:%M", time.gmtime(time.time() - s))[:4] for s in (0, 60)
            }

            go(page, "Browse")
            page.get_by_role("link", name="catalog").click()
            first = page.locator("tbody tr").first
            expect(page.locator("tbody tr")).to_have_count(25)
            before = first.inner_text()
            page.get_by_role("link", name="Next page").click()
            expect(first).not_to_have_text(before, use_inner_text=True)
            see(page, "First page", "table")
            submit(page, "Search", starts=999)
            see(page, "all 355 characters", "table-search")
            page.locator("main").get_by_role("link", name="Explain").click()
            see(page, "The stored row is right", "explain")

            bad = Event(10_000, "item", item, item | {"price_cents": "dear"}).debezium()
            append(log, [*range(199), bad])
            go(page, "Dead letters")
            see(page, "200 dead letters", "letters-locked")
            append(log, [MARKUP + "y" * 3000])
            expect(page.locator("tbody tr").first).to_contain_text("Cut at 2,000 characters")
            see(page, "1 to 25 of 201", "letters")
            assert "y" * 3000 in json.loads(downloaded(page, "Download it whole"))["record"]
            page.get_by_role("link", name="Older").click()
            expect(page.locator("main")).to_contain_text("26 to 50 of 201")

            page.goto(f"{ask.url}/#explain?key=9999")
            see(page, "is about this row, or one that it reads", "explain-letter")
            expect(page.locator("main .pill").first).to_contain_text("may be wrong")
            with (job / "steps.py").open("a") as file:
                file.write("EDITED = True\n")
            explain(page, 9999)
            see(page, "The job's files differ from the store's", "explain-files")
            with open_store(embedded) as store:
                cells = store.get("catalog", [b"9999"])[b"9999"] | {b"stock": b"7"}
                store.replace("catalog", {b"9999": cells}, store.ticket("catalog.state"))
            explain(page, 9999)
            see(page, "The stored row is wrong", "explain-wrong")
            explain(page, MARKUP)
            see(page, "is not a valid int", "explain-refused")

            page.goto(f"{ask.url}/docs")
            see(page, "/tables/{table}/rows/{key}", "api")
            go(page, "Overview")
            os.killpg(process.pid, signal.SIGKILL)
            see(page, "has stopped reporting", "lost")
            worker = page.locator("#problems").inner_text().partition("worker ")[2].split()[0]
            expect(card(page, "Workers").last).to_contain_text(worker)
    see(page, "tidemill serve does not answer", "unreachable")
    assert page.title() == "catalog · Tidemill"


def test_redraws_keep_scroll_focus_and_selection_and_old_figures_say_so(page, embedded, history):
    full(CATALOG, embedded, history.snapshot)
    log = write(history.snapshot.parent / "quiet", log_jsonl="") / "log.jsonl"
    with served(CATALOG, embedded) as ask, streaming(CATALOG, embedded, log):
        page.set_viewport_size(PHONE)
        page.goto(f"{ask.url}/#overview")
        graph, process = (
            page.locator(".scrolling:has(.graph)"),
            card(page, "Workers").get_by_text("pid"),
        )
        graph.evaluate("element => element.scrollLeft = 200")
        graph.focus()
        process.select_text()
        selected, dump = page.evaluate("getSelection().toString()"), card(page, "Dump")
        for _ in range(2):
            expect(dump).not_to_have_text(dump.text_content())  # which says how long ago
        assert "pid" in selected and page.evaluate("getSelection().toString()") == selected
        assert graph.evaluate("element => element.scrollLeft") == 200

        page.goto(f"{ask.url}/#browse?table=catalog")
        (link := page.get_by_role("link", name="Next page")).focus()
        page.locator("[name=starts]").evaluate("input => input.value = 'half typed'")
        for _ in range(2):
            page.wait_for_event("response", lambda answer: "/rows" in answer.url)
        expect(link).to_be_focused()
        expect(page.locator("[name=starts]")).to_have_value("half typed")

        os.kill(ask.pid, signal.SIGSTOP)
        try:
            expect(page.locator("#age")).to_contain_text("These figures are", timeout=10_000)
            expect(page.locator("#health")).not_to_have_text("healthy", timeout=100)
            see(page, "s old", "frozen")
            go(page, "Dead letters")
            expect(page.locator("main table")).to_have_count(0, timeout=1000)
            see(page, "could not be loaded", "frozen-other-tab")
        finally:
            os.kill(ask.pid, signal.SIGCONT)
        expect(page.locator("#health")).to_have_text("healthy")
        expect(page.locator("#age")).to_be_empty()
        spans = "async () => [9.14e-7, 0].map((await import('/console/format.js')).span)"
        assert page.evaluate(spans) == ["914 ns", "0 s"]


def test_one_address_among_forty_by_keyboard_alone(page, embedded, tmp_path):
    start = 1_700_000_040_000  # 2023-11-14 22:14 UTC
    requests = [
        {
            "id": f"{ip} {minute} {n}",
            "ip": f"10.0.0.{ip}",
            "status": 500 if ip and minute > 4 else 200,
        }
        | {"user": None}
        | dict.fromkeys(["time", "arrived"], start + 60_000 * minute + n)
        for ip in range(40)
        for minute in range(12)
        for n in range(3)
    ]
    append(write(tmp_path / "archive") / "request.jsonl", requests)
    full(TRAFFIC, embedded, tmp_path / "archive", processes=1)
    full(orders := ROOT / "jobs" / "orders", embedded, orders / "sample" / "archive", processes=1)

    def press(name):
        target = page.get_by_role("link", name=name, exact=True).last
        expect(target).to_be_visible()
        for _ in range(60):
            if target.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"the keyboard does not reach {name}")

    with served(TRAFFIC, embedded) as ask:
        page.goto(ask.url)
        see(page, "orders", "jobs")
        expect(page.locator("tbody .pill")).to_have_text(["healthy", "healthy"])
        press("Browse")
        press("trend")
        see(page, "The latest window of each key", "variable")
        submit(page, "Search", starts="10.0.0.3")
        expect(page.locator("tbody tr")).to_have_count(11)
        expect(page.locator("tbody tr").first.locator("code")).to_have_text("10.0.0.3")
        page.locator("[name=starts]").select_text()
        page.keyboard.type("10.0.0.37\n")
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody")).to_contain_text("2023-11-14 22:35:00 UTC")
        press("Chart")
        see(page, "failing: 0.2", "variable-chart")
        expect(card(page, "error_ratio").locator(".threshold")).to_have_count(1)
        expect(card(page, "error_ratio").locator(".alert")).to_have_count(1)
        submit(page, "Show", since="14 Nov 2023 22:20", until="2023-11-14 22:22")
        expect(card(page, "Windows").locator("tbody tr")).to_have_count(3)
        submit(page, "Show", since="11/14/2023")
        see(page, "is not a time: write", "variable-bad-time")

        go(page, "Alerts")
        see(page, "39 alerts of failing, the newest first", "alerts-locked")
        page.get_by_role("link", name="Older").click()
        expect(page.locator("tbody tr")).to_have_count(14)
        page.locator("main").get_by_role("link", name="Explain").first.click()
        see(page, "The stored row is right", "explain-alert")
        page.get_by_label("Table").select_option("per_ip")
        for key, end in ("10.0.0.37", "22:30"), ("10.0.0.37|14 Nov 2023 22:20", "22:20"):
            explain(page, key)
            see(page, f"ended 2023-11-14 {end}:00 UTC", "explain-window")

    with served(orders, embedded) as ask:
        page.goto(f"{ask.url}/#alerts?rule=unpaid")
        see(page, "of unpaid, the newest first", "alerts-absence")
        page.locator("main").get_by_role("link", name="Explain").first.click()
        expect(page.locator("main")).to_contain_text("The stored row is right")
        go(page, "Overview")
        see(page, "slowest", "orders-overview")


def test_the_graph_has_the_upstream_its_audit_and_the_receiver(page, embedded, tmp_path):
    job = """
    name: copy
    upstreams: {crm: {versions: lsn}}
    sources: {t: {upstream: crm, key: id, fields: {id: int}}}
    tables: {out: {row_per: t, send: db, fields: {id: int}}}
    chains: {t: {save: {use: put, input: t, table: out}}}
    receivers: {db: {url: "sqlite:///FOLDER/copy.db"}}
    """
    job = write(tmp_path / "job", job_yaml=job.replace("FOLDER", str(tmp_path)))
    with closing(Postgres()) as db:
        db("create table t (id int primary key); insert into t values (1)")
        full(job, embedded, db.url, processes=1)
        with streaming(job, embedded, db.url, "--audit", db.url), served(job, embedded) as ask:
            page.goto(f"{ask.url}/#overview")
            for kind, name in ("upstream", "crm"), ("audit", "audit crm"), ("receiver", "db"):
                expect(page.locator(f".graph .{kind}")).to_contain_text(
                    re.compile(rf"{name}.*lag \d")
                )
            see(page, "audit crm", "overview-audit")


def test_under_another_name_it_asks_for_the_token(page, embedded):
    with served(CATALOG, embedded, token="sesame") as ask:
        page.goto(ask.url.replace("127.0.0.1", "wall.localhost"))  # Chromium maps it to loopback
        submit(page, "Open", token="ses\N{EN DASH}ame")
        expect(page.locator("#problems")).to_have_text("Wrong token.")
        page.reload()
        see(page, "Wrong token.", "token-wrong")
        submit(page, "Open", token="sesame")
        see(page, "holds nothing", "token-right")
        go(page, "API")
        assert "/status" in json.loads(downloaded(page, "Download the OpenAPI document"))["paths"]
        go(page, "Run")
        see(page, "Control is off", "control-off")


def test_a_row_whose_step_fails_has_no_expected_cells(page, embedded, tmp_path):
    job = """
    name: halves
    sources: {t: {key: id, fields: {id: int, n: int}}}
    tables: {out: {row_per: t, fields: {id: int, n: int}}}
    chains:
      t:
        part: {use: compute, input: t, set: {n: "6 // n"}}
        save: {use: put, input: part, table: out}
    """
    write(tmp_path, job_yaml=job)
    with open_store(embedded) as store, Worker(load_job(tmp_path), store, error_budget=1) as worker:
        for position, n in (1, 2), (2, 0):
            worker.upsert("t", {"id": 1, "n": n}, position)
            worker.flush()
    with served(tmp_path, embedded) as ask:
        page.goto(f"{ask.url}/#explain?table=out&key=1")
        see(page, "A step fails on this row", "explain-failed")
        cells = page.locator("section", has=page.get_by_role("heading", name="Cells"))
        assert cells.locator("td:last-child").all_inner_texts() == ["\N{EN DASH}"] * 2
