"""Each of the console's actions, in a real browser, on a job that reads Kafka into HBase."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, act, browsing, card, downloaded, go, see, submit
from tests.support.helpers import (
    CONTROL,
    append,
    eventually,
    run,
    served,
    services,
    serving,
    status,
    table,
    write,
)
from tests.support.upstream import Topic
from tidemill import open_store

pytestmark = [pytest.mark.services, pytest.mark.alone]
JOB = """
name: door
sources:
  visit: {id: id, time: time, lateness: 0s, fields: {id: int, time: int, ip: str}}
variables:
  per_ip: {from: visit, by: ip, window: 2s, values: {hits: count}}

# Whoever knocks too often.
rules:
  busy: {when: per_ip.hits > threshold, threshold: 5, send: oncall}

receivers:
  oncall: {url: "URL"}
"""


class Door:
    """The job, with ten past windows in which the address N knocks N times."""

    def __init__(self, folder, location, hook):
        self.job = write(folder / "door", job_yaml=JOB.replace("URL", hook))
        self.topic, self.location, self._ids = Topic(1), location, iter(range(10**6))
        past = (int(time.time()) - 600) // 2 * 2000
        visits = [
            self._visit(f"10.0.0.{n}", past + 2000 * n) for n in range(1, 11) for _ in range(n)
        ]
        self.archive = write(folder / "archive") / "visit.jsonl"
        append(self.archive, visits)
        streams = {"live": {"input": self.topic.url, "error_budget": 10}}
        named = {"streams": streams, "dumps": {"nightly": {"input": str(folder / "archive")}}}
        self.conf = write(folder, site_yaml=json.dumps(named | {"store": location})) / "site.yaml"

    def _visit(self, ip, at):
        return {"id": next(self._ids), "ip": ip, "time": at}

    def knock(self, ip, times=12):
        at = int(1000 * time.time()) + 1000
        self.send(*(json.dumps(self._visit(ip, at)) for _ in range(times)))

    def send(self, *texts):
        for text in texts:
            self.topic.producer.produce(self.topic.name, text)
        assert self.topic.producer.flush(30) == 0

    def alerted(self):
        return {ip for ip, _ in table(self.job, self.location, "busy")}

    def run(self, command, *more, **options):
        return run(command, self.job, *more, "--conf", self.conf, **options)

    def close(self):
        self.run("stop")


@pytest.fixture
def room(tmp_path, hbase):
    """Give the unlocked page, the job after its first dump, and the keys that were sent."""
    sent = []
    with (
        serving(lambda request: (200, sent.append(json.loads(request.body)["key"]["ip"]))) as hook,
        closing(Door(tmp_path, hbase, hook)) as door,
        served(door.job, hbase, "--conf", door.conf, control=CONTROL) as ask,
        browsing() as page,
    ):
        page.goto(f"{ask.url}/#run")
        submit(page, "Unlock", token="not \N{EN DASH} it")
        see(page, "Wrong token.", "run-locked")
        submit(page, "Unlock", token=CONTROL)
        assert "full of door: 55 records read" in act(page, "Start nightly")
        act(page, "Start live", "running")
        expect(card(page, "Streams").locator("td .pill")).to_have_text("alive")
        yield page, door, sent


def test_running_and_editing_a_job_with_an_outage_between(room):
    page, door, sent = room
    _pause_and_resume(page, door, sent)
    _silence_and_thresholds(page, door, sent)
    _dead_letters(page, door)
    _outage(page, door, sent)
    _edit(page, door, sent)
    _verify_rebuild_and_stop(page, door)
    go(page, "History")
    see(page, "from the console", "history")
    done = [json.loads(line) for line in door.run("history", "--json").stdout.splitlines()]
    assert {each["command"] for each in done if each["who"].endswith("the console")} == {
        *("full", "start", "pause", "resume", "silence", "thresholds", "deploy", "rollback"),
        *("dead-letters --replay", "dead-letters --drop", "verify", "rebuild", "stop"),
        "stop --dump",
    }


def _pause_and_resume(page, door, sent):
    assert "still running" in act(page, "Start live", "failed")
    act(page, "Pause")
    door.knock("while paused")
    see(page, "run tidemill resume", "run-paused")
    expect(card(page, "Streams").locator("td .pill")).to_have_text("paused")
    time.sleep(4)
    assert "while paused" not in door.alerted()
    act(page, "Resume")
    eventually(lambda: sent == ["while paused"])
    expect(page.locator("#health")).to_have_text("healthy")
    go(page, "Overview")
    see(page, "oncall", "door-overview")
    expect(page.locator(".graph .receiver")).to_contain_text("lag 0 s")


def _silence_and_thresholds(page, door, sent):
    go(page, "Edit")
    act(page, "Set", key="lenient", threshold=50)
    expect(card(page, "Thresholds by key").locator("tbody")).to_contain_text("lenient")
    assert "has passed" in act(page, "Set", "failed", time="yesterday")
    go(page, "Alerts")
    assert "not a span" in act(page, "Silence busy", "failed", span="a while")
    act(page, "Silence busy", key=MARKUP, span="1h")
    expect(card(page, "Silences").locator("tbody")).to_contain_text(MARKUP)
    time.sleep(4)  # a threshold holds from five seconds on
    for ip in MARKUP, "lenient", "heard":
        door.knock(ip)
    eventually(
        lambda: "heard" in sent and not status(door.job, door.location).unsent_alerts["oncall"]
    )
    expect(card(page, "of busy")).to_contain_text(MARKUP)
    see(page, "8 alerts of busy", "alerts")
    assert MARKUP not in sent and "lenient" not in door.alerted()
    act(page, "End")
    door.knock(MARKUP)
    eventually(lambda: MARKUP in sent)


def _dead_letters(page, door):
    door.send("one", "two", "three")
    go(page, "Dead letters")
    see(page, "3 dead letters", "letters-control")
    assert "3 dead letters left" in act(page, "Replay all", "failed")
    see(page, "failed", "letters-failed")
    act(page, "Drop", within=page.locator("tbody tr").first)
    expect(page.locator("main")).to_contain_text("2 dead letters")
    act(page, "Drop all")
    expect(page.locator("main")).to_contain_text("No record has been passed by")


def _outage(page, door, sent):
    go(page, "Run")
    expect(card(page, "Streams")).to_be_visible()
    pid = int(re.search(r"gateway .* pid (\d+)", services("status", "hbase"))[1])
    os.kill(pid, signal.SIGSTOP)
    try:
        door.knock("in the outage")
        expect(page.locator("#health")).to_have_text("out of reach")
        see(page, "These figures are", "outage")
        assert "HBase at 127.0.0.1:9090" in act(page, "Pause", "failed")
        go(page, "Alerts")
        see(page, "could not be loaded", "outage-other-tab")
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(page.locator("main")).to_contain_text("in the outage")
    expect(page.locator("#health")).to_have_text("healthy")
    eventually(lambda: "in the outage" in sent)


def _edit(page, door, sent):
    go(page, "Edit")
    area, publish = (
        page.get_by_label("Variables and rules"),
        page.get_by_role("button", name="Publish"),
    )
    text, before = area.input_value(), door.alerted()
    area.fill(text.replace("per_ip.hits", "per_ip.hist"))
    see(page, "did you mean 'hits'", "edit-mistake")
    page.get_by_role("button", name="Line 5").click()
    assert area.evaluate("e => e.value.slice(e.selectionStart, e.selectionEnd)").startswith(
        "  busy"
    )
    area.fill(text.replace("threshold: 5", "threshold: 3"))
    expect(page.locator("#mistakes")).to_have_text("No mistakes.")
    expect(publish).to_be_disabled()
    act(page, "Plan")
    see(page, "2 more would have fired", "edit-plan")
    assert door.alerted() == before

    with page.context.browser.new_page() as other:  # someone who began from the same version
        other.goto(page.url)
        submit(other, "Unlock", token=CONTROL)
        other.get_by_label("Variables and rules").fill(text.replace("threshold: 5", "threshold: 9"))
        act(page, "Publish")
        see(other, "Another version has been published", "edit-conflict")
        expect(other.get_by_role("button", name="Plan")).to_be_disabled()
    see(page, "rules.busy", "edit-published")
    assert door.alerted() == before | {"10.0.0.4", "10.0.0.5"}
    door.knock("four times", 4)
    eventually(lambda: "four times" in sent)
    assert "10.0.0.4" not in sent  # history raises alerts, and sends none

    assert "has edits that these files lack: rules.busy" in door.run("rebuild", status=1).stderr
    patch = downloaded(page, "Download the patch")
    copy = write(door.job.parent / "copy", job_yaml=(door.job / "job.yaml").read_text())
    subprocess.run(["git", "apply", "-"], input=patch, text=True, cwd=copy, check=True)
    assert "nothing to deploy" in run("plan", copy, "--conf", door.conf).stdout
    act(page, "Roll back")
    expect(area).to_have_value(text)
    assert door.alerted() == before


def _verify_rebuild_and_stop(page, door):
    go(page, "Run")

    def spoil():
        with open_store(door.location) as store:
            [row] = store.scan("busy", b"", None, 1)
            store.replace("busy", {row: {}}, store.ticket("door.state"))

    before = door.alerted()
    spoil()
    assert "1 row is wrong" in act(page, "Verify", "failed")
    see(page, "the last verify found wrong rows", "run-wrong")
    act(page, "Rebuild")
    assert door.alerted() == before
    spoil()
    page.get_by_label("Wrong rows").select_option("repair")
    assert "0 rows are wrong now" in act(page, "Verify")
    assert door.alerted() == before

    with door.archive.open("a") as file:  # so that there is time to stop it
        file.write(door.archive.read_text() * 20_000)
    act(page, "Start nightly", "running")
    expect(card(page, "Dumps").locator(".pill")).to_have_text("running")
    assert "1 dump stopped" in act(page, "Stop the dump")
    expect(card(page, "Dumps").locator(".pill")).to_have_text("stopped")
    assert "1 worker stopped" in act(page, "Stop streams")
    expect(page.locator("summary", has_text="start live").locator(".pill")).to_have_text("done")
    see(page, "stopped", "run")
