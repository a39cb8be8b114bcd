"""The model of `jobs/ranking` is that of a plain loop, bit for bit, however it is run."""

import json
import os
import signal
import subprocess
import time
import uuid

import pytest

from tests.support.helpers import eventually, full, run, running, served, stream, table, write
from tests.support.ranking import JOB, Audience, plain_loop
from tests.support.upstream import Topic
from tidemill import open_store


def check(location, audience):
    samples, found = audience.samples(), table(JOB, location, "sample")
    assert {id: (row["clicked"], row["features"]) for id, row in found.items()} == {
        sample["id"]: (sample["clicked"], sample["features"]) for sample in samples
    }
    model, newest = plain_loop(samples)[0], table(JOB, location, "model")["newest"]
    assert (newest["weights"], newest["intercept"]) == (model.weights, model.intercept)


def cells(location):
    with open_store(location) as store:
        names = "sample", "model", "scored", "quality", "worse"
        return {name: [row for page in store.pages(name) for row in page.items()] for name in names}


def test_a_stream_and_a_dump_learn_what_a_plain_loop_does(embedded, tmp_path):
    audience, dumped = Audience(600), str(tmp_path / "dumped")
    full(JOB, dumped, audience.write_archive(tmp_path / "archive"), processes=1)
    check(dumped, audience)
    stream(JOB, embedded, audience.write_feed(tmp_path / "feed"), batch_records=200, processes=1)
    assert cells(embedded) == cells(dumped)

    with served(JOB, embedded) as ask:
        ranked = ask("/queries/rank?user=3&item=1&item=2&item=999").json()
        assert sorted(each["item_id"] for each in ranked) == [1, 2, 999]
        assert 1 > ranked[0]["score"] > ranked[1]["score"] > ranked[2]["score"] > 0
        for query, cause in (
            ("user=x&item=1", "`user`"),
            ("user=1", "`item`"),
            ("user=1&item=1&z=", "`z`"),
        ):
            assert ask(f"/queries/rank?{query}", 400).json()["detail"].startswith(cause)


@pytest.mark.services
def test_the_alert_sees_the_model_get_worse(embedded, tmp_path):
    audience = Audience(900, pause_ms=60_000)
    clicked, last_hours = {click["impression_id"] for click in audience.clicks}, slice(-120, None)
    for shown in (each for each in audience.impressions[last_hours] if each["id"] not in clicked):
        audience.clicks.append({"impression_id": shown["id"]} | shown)
    full(JOB, embedded, audience.write_archive(tmp_path), processes=1)
    [(end, alert)] = table(JOB, embedded, "worse").items()
    assert end > audience.impressions[last_hours][0]["time"]
    assert alert["values"]["quality.log_loss"] > 0.8


@pytest.mark.services
def test_kafka_on_beam_with_kills_equals_a_dump_on_spark(hbase, tmp_path):
    audience, prefix, dumped = Audience(450), f"t{uuid.uuid4().hex[:10]}", f"{hbase}d"
    text = (JOB / "job.yaml").read_text()
    for name in "impression", "click":
        text = text.replace(f"  {name}:\n", f"  {name}:\n    table: {prefix}.{name}\n", 1)
    job = write(tmp_path / "job", job_yaml=text, steps_py=(JOB / "steps.py").read_text())
    run("full", job, "--input", audience.write_start(tmp_path / "start"), "--store", hbase)
    feeds = {Topic(3, f"{prefix}.{name}"): records for name, records in audience.feeds()}
    (conf := tmp_path / "small.yaml").write_text("worker: {batch_records: 150, processes: 1}")
    topics = "kafka://127.0.0.1:9092/" + ",".join(topic.name for topic in feeds)
    command = "stream", job, "--input", topics, "--on", "beam", "--store", hbase, "--conf", conf
    for part in range(3):
        for topic, records in feeds.items():
            for record in records[part::3]:
                topic.producer.produce(
                    topic.name, json.dumps(record), partition=record.get("time", 0) % 3
                )
            assert topic.producer.flush(60) == 0
        before = cells(hbase)["sample"]
        with running(*command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
            eventually(lambda: cells(hbase)["sample"] != before)  # noqa: B023
            time.sleep(part)
            os.killpg(process.pid, signal.SIGKILL)
    run(*command, "--until-idle")
    archive = audience.write_archive(tmp_path / "archive")
    run("full", job, "--input", archive, "--on", "spark", "--store", dumped)
    assert cells(hbase) == cells(dumped)
    check(hbase, audience)
