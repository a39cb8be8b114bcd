"""The console in Chromium. Set SCREENSHOTS to a folder to keep a picture of each state."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.helpers import CATALOG, ROOT, append, driver, full, served, streaming, write
from tests.support.shop import Event
from tidemill import Worker, load_job, open_store
from tidemill.model.errors import Stopped
from tidemill.runtime import passes

pytestmark = pytest.mark.services
MARKUP = """<img src=x onerror="document.title='taken'"><b>bold</b>"""
QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"
expect.set_options(timeout=40_000)


@pytest.fixture
def page():
    errors, hosts = [], set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
        yield page
        browser.close()
    assert (errors, len(hosts)) == ([], 1)


def see(page, text, name):
    expect(page.locator("body")).to_contain_text(text)
    assert not page.locator("main img, main b").count()
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def go(page, tab):
    page.get_by_role("link", name=tab, exact=True).click()


def explain(page, key):
    page.get_by_label("Key").fill(str(key))
    page.get_by_role("button", name="Explain").click()


def test_a_job_from_an_empty_store_to_a_killed_stream(page, embedded, history, tmp_path):
    item = {"id": 9999, "seller_id": 1, "category_id": 5, "title": MARKUP, "price_cents": 1}
    log = tmp_path / "log.jsonl"
    with served(CATALOG, embedded) as ask:
        page.goto(ask.url)
        see(page, "holds nothing of this job yet", "empty-overview")
        for tab, text in (
            ("Variables and alerts", "no variables"),
            ("Dead letters", "No record"),
            ("Explain", "Give a row's key"),
        ):
            go(page, tab)
            see(page, text, f"empty-{tab.split()[0].lower()}")

        go(page, "Overview")
        with driver(CATALOG, embedded) as each, pytest.raises(Stopped):
            each.show = lambda *_: each.stop.set()
            passes.full(each, str(history.snapshot))
        see(page, "full: load pass", "dump")
        full(CATALOG, embedded, history.snapshot)

        log.write_text(MARKUP + "\n")
        with streaming(CATALOG, embedded, log, "--error-budget", 5) as process:
            added = Event(9999, "item", None, item | {"status": "on_sale"})
            append(log, map(Event.debezium, [*history.events, added]))
            expect(page.locator(".graph .slow")).to_have_count(1)
            expect(page.locator("#health")).to_have_text("healthy")
            see(page, "log.jsonl:1502", "overview")

            go(page, "Dead letters")
            see(page, MARKUP, "letters")
            go(page, "Explain")
            explain(page, 9999)
            see(page, MARKUP, "explain")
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
    see(page, "tidemill serve does not answer", "unreachable")
    assert page.title() == "catalog · Tidemill"


@pytest.mark.parametrize(("name", "rule"), [("traffic", "failing"), ("orders", "unpaid")])
def test_an_alert_leads_to_its_explanation(page, embedded, name, rule):
    job = ROOT / "jobs" / name
    full(job, embedded, job / "sample" / "archive", processes=1)
    with served(job, embedded) as ask:
        page.goto(ask.url)
        see(page, "slowest", f"{name}-overview")
        go(page, "Variables and alerts")
        see(page, f"Newest alerts of {rule}", f"{name}-alerts")
        page.locator("section", has_text=f"Newest alerts of {rule}").get_by_role(
            "link"
        ).first.click()
        see(page, "The stored row is right", f"{name}-explain")


def test_under_another_name_it_asks_for_the_token(page, embedded):
    with served(CATALOG, embedded, token="sesame") as ask:
        page.goto(ask.url.replace("127.0.0.1", "wall.localhost"))  # Chromium maps it to loopback
        for token, text in ("wrong", "That is not the token"), ("sesame", "holds nothing"):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
            see(page, text, f"token-{token}")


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
