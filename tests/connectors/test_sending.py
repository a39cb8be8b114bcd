"""The outbox, and each kind of receiver."""

import email
import email.policy
import json
import os
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from contextlib import closing

import pytest
from aiosmtpd.controller import Controller
from confluent_kafka import Consumer

from tests.support.helpers import eventually, full, running, serving, stream, table, write
from tests.support.shop import write_lines
from tests.support.upstream import BROKER, Topic
from tidemill import open_store
from tidemill.state.queue import Queue

NASTY = "x'); drop table alerts;--\r\nBcc: eve@example.org/../?a=b#=?utf-8?q?=0A?={rule}"


def job(folder, **receivers):
    text = f"""
    name: alarm
    sources:
      hit: {{id: id, time: t, arrived: at, lateness: 1s,
            fields: {{id: int, t: int, at: int, k: str}}}}
    variables: {{v: {{from: hit, by: k, window: 1s, values: {{hits: count}}}}}}
    rules: {{busy: {{when: v.hits >= 2, send: {list(receivers)}}}}}
    receivers: {json.dumps(receivers)}
    """
    return write(folder / "job", job_yaml=text)


def archive(folder, *keys):
    hits = ({"id": n, "t": 0, "at": 0, "k": key} for n, key in enumerate(keys * 2))
    return write_lines(write(folder / "archive") / "hit.jsonl", hits).parent


@pytest.fixture
def mailbox():
    class Box(list):
        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            self.append((envelope.rcpt_tos, message, time.time()))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box = Box()
    box.receiver = {"url": f"smtp://127.0.0.1:{port}", "to": "oncall@example.org"}
    server = Controller(box, hostname="127.0.0.1", port=port)
    server.start()
    yield box
    server.stop()


def test_event_text_stays_text_for_every_receiver(tmp_path, embedded, mailbox):
    requests = []
    with serving(lambda request: (requests.append(request), (200, ""))[1]) as url:
        path = job(
            tmp_path,
            hook={"url": url + "/for/{k}?rule={rule}"},
            mail=mailbox.receiver,
            sql={"url": f"sqlite:///{tmp_path}/db"},
            kept={"url": "store://sent"},
            queued={"url": "queue://alerts"},
        )
        assert full(path, f"{embedded}2", events := archive(tmp_path, NASTY))["alerts"] == 1
        assert (requests, mailbox) == ([], [])
        assert stream(path, embedded, events)["sent"] == 5
    id = table(path, embedded, "busy")[NASTY, 1000]["alert_id"]
    alert = {"id": id, "rule": "busy", "key": {"k": NASTY}, "end_ms": 1000, "values": {"v.hits": 2}}

    [request], [(recipients, mail, _)] = requests, mailbox
    assert json.loads(request.body) == json.loads(mail.get_content()) == alert
    assert request.headers["Idempotency-Key"] == id
    assert [request.path.count(each) for each in "/?#."] == [2, 1, 0, 0]
    assert (recipients, mail["Bcc"]) == (["oncall@example.org"], None)
    assert mail["Subject"].startswith("busy: x'); drop table alerts;--  Bcc: eve")
    assert mail["Subject"].endswith("=0A?={rule}")
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        [(stored, key)] = db.execute("select id, key from alerts")
    assert (stored, json.loads(key)) == (id, alert["key"])
    with open_store(embedded) as store:
        assert json.loads(store.get("sent", [id.encode()])[id.encode()][b"key"]) == alert["key"]
        [log] = (queue := Queue(store, "queue://alerts")).heads()
        assert json.loads(queue.read(log, 0, 1, 1)[0][0].data) == alert


@pytest.mark.services
def test_a_failing_receiver_is_retried_and_holds_up_nothing(tmp_path, embedded, monkeypatch):
    tries, taken, is_up = [], [], threading.Event()

    def answer(request):
        key = json.loads(request.body)["key"]["k"]
        if request.path == "/stuck":
            is_up.wait(60)
        elif key == "poison" and not is_up.is_set():
            tries.append(time.monotonic())
            return 500, ""
        taken.append((request.path, key))
        return 200, ""

    monkeypatch.setenv("TOKEN", "hunter2")
    with serving(answer) as url, (tmp_path / "log").open("w") as log:
        picky = {"url": url + "/picky", "headers": {"Authorization": "${TOKEN}"}}
        broken = {"url": "nosuch://user:${TOKEN}@/db"}
        path = job(tmp_path, stuck={"url": url + "/stuck"}, picky=picky, broken=broken)
        events = archive(tmp_path, "poison", "a", "b")
        with running("stream", path, "--input", events, "--store", embedded, stderr=log):
            eventually(lambda: len(tries) == 3)
            assert sorted(taken) == [("/picky", "a"), ("/picky", "b")]
            assert tries[2] - tries[1] >= 2
            is_up.set()
            eventually(lambda: len(set(taken)) == 6)
    assert "broken did not take alert" in (tmp_path / "log").read_text()
    assert "hunter2" not in (tmp_path / "log").read_text()


@pytest.mark.services
@pytest.mark.parametrize("on", ["local", "beam"])
def test_from_kafka_an_alert_arrives_soon_and_survives_a_kill(tmp_path, hbase, mailbox, on):
    hits, alerts, posts, killed = Topic(3), Topic(1), [], threading.Event()

    def answer(request):
        posts.append((json.loads(request.body), time.time()))
        if posts[-1][0]["key"] == {"k": "fatal"} and not killed.is_set():
            os.killpg(process.pid, signal.SIGKILL)  # sent, and not yet marked
            killed.set()
        return 200, ""

    def burst(key):
        now = int(time.time() * 1000)
        for number in 0, 1, 1:
            hit = {"id": now + number, "t": now, "k": key}  # the broker says when it arrived
            hits.producer.produce(hits.name, json.dumps(hit), partition=number)
        assert hits.producer.flush(30) == 0

    def ids(key):
        return [alert["id"] for alert, _ in posts if alert["key"] == {"k": key}]

    with serving(answer) as url:
        path = job(tmp_path, hook={"url": url}, mail=mailbox.receiver, topic={"url": alerts.url})
        command = "stream", path, "--input", hits.url, "--store", hbase, "--on", on
        with running(*command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
            burst("warm")
            eventually(lambda: ids("warm") and mailbox)
            burst("timed")
            eventually(lambda: ids("timed") and len(mailbox) == 2)
            alert, posted = posts[-1]
            final = alert["end_ms"] / 1000 + 1
            assert all(final <= at < final + 15 for at in (posted, mailbox[-1][2]))
            assert alert["values"] == {"v.hits": 2}
            burst("fatal")
            assert killed.wait(60)
        burst("meanwhile")
        with running(*command):
            eventually(lambda: len(ids("fatal")) == 2 and ids("meanwhile"))
            raised = {row["alert_id"] for row in table(path, hbase, "busy").values()}
            eventually(lambda: {json.loads(m.get_content())["id"] for _, m, _ in mailbox} == raised)
            settings = BROKER | {"group.id": alerts.name, "auto.offset.reset": "earliest"}
            with closing(Consumer(settings)) as consumer:
                consumer.subscribe([alerts.name])
                keys = set()
                eventually(
                    lambda: (
                        keys.update(m.key().decode() for m in consumer.consume(9, 1))
                        or keys == raised
                    )
                )
    assert len(set(ids("fatal"))) == 1
    assert {alert["id"] for alert, _ in posts} == raised
    assert len(raised) == 4
