import io
import json
import os
import subprocess
import threading
import time
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from scripts.servers.kafka import BROKER as SERVER
from tests.support.helpers import (
    CATALOG,
    copying,
    driver,
    eventually,
    full,
    run,
    running,
    services,
    serving,
    stream,
    table,
    write,
    wrong,
)
from tests.support.upstream import BROKER, Topic
from tidemill import TidemillError
from tidemill.connectors.kafka import source as kafka

pytestmark = pytest.mark.services


@pytest.mark.parametrize("on", ["local", "beam"])
def test_two_topics_give_the_right_table_and_are_read_once(on, hbase, history):
    topics = Topic(), Topic(1)
    topics[0].send(history.events[::-2])
    topics[1].send(history.events[-2::-2])
    topics[1].producer.produce(topics[1].name, None, "a tombstone")
    topics[1].send(history.events[:10])
    full(CATALOG, hbase, history.snapshot)
    command = "stream", CATALOG, "--conf", "cluster", "--store", hbase, "--on", on, "--until-idle"
    command += "--input", f"{topics[0].url},{topics[1].name}"
    assert "1 message skipped" in run(*command).stderr
    assert wrong(hbase, history.after) == []
    assert "nothing new" in run(*command).stderr


def test_an_offset_is_committed_only_after_the_write(embedded, history):
    topic = Topic(1)

    def committed():
        with driver(CATALOG, embedded) as each:
            consumer = Consumer(BROKER | {"group.id": f"tidemill-catalog-{each.state.reader_id()}"})
        [partition] = consumer.committed([TopicPartition(topic.name, 0)], 30)
        consumer.close()
        return partition.offset

    topic.send(history.events[:5])
    stream(CATALOG, embedded, topic.url)
    topic.producer.produce(topic.name, "{broken")
    topic.send(history.events[5:9])
    for _ in range(2):
        with pytest.raises(TidemillError, match=rf"{topic.name}\[0\]@5: "):
            stream(CATALOG, embedded, topic.url)
    assert committed() == 5


def test_aborted_messages_are_not_read_and_markers_do_not_hold_the_end_up(embedded, history):
    topic = Topic(1)
    topic.producer = Producer(BROKER | {"transactional.id": topic.name})
    topic.producer.init_transactions(60)
    for events, end in (history.events[:9], "abort"), (history.events[:1], "commit"):
        topic.producer.begin_transaction()
        topic.send(events)
        getattr(topic.producer, f"{end}_transaction")()
    time.sleep(0.5)  # the broker writes the marker after it has answered
    assert stream(CATALOG, embedded, topic.url)["changes"] == 1


def test_only_the_polling_thread_calls_the_consumer(embedded, history, monkeypatch):
    threads = set()

    class Watched(kafka.Consumer):
        def __getattribute__(self, name):
            threads.add((name, threading.get_ident()))
            return super().__getattribute__(name)

    monkeypatch.setattr(kafka, "Consumer", Watched)
    (topic := Topic(1)).send(history.events[:5])
    stream(CATALOG, embedded, topic.url)
    assert "commit" in dict(threads)
    assert len({thread for _, thread in threads}) == 1


def test_retention_that_took_unread_messages_stops_the_stream(embedded, history):
    topic = Topic(1)
    topic.send(history.events[:5])
    stream(CATALOG, embedded, topic.url)
    topic.send(history.events[5:20])
    [deleted] = topic.admin.delete_records([TopicPartition(topic.name, 0, 10)]).values()
    deleted.result()
    command = "stream", CATALOG, "--store", embedded, "--input", topic.url, "--until-idle"
    assert "retention took it" in run(*command, status=1).stderr
    assert "changes applied" in run(*command, "--from-start").stderr


def test_sasl_settings_pass_through_and_the_password_is_never_shown(embedded, history, tmp_path):
    topic = Topic()
    topic.send(history.events[:1])
    profile = """
    kafka:
      security.protocol: SASL_PLAINTEXT
      sasl.mechanism: PLAIN
      sasl.username: test
      sasl.password: ${KAFKA_PASSWORD}
    """
    command = "stream", CATALOG, "--store", embedded, "--until-idle"
    command += "--conf", write(tmp_path, conf_yaml=profile) / "conf.yaml"
    command += "--input", topic.url.replace("9092", "9094")
    assert "environment variable KAFKA_PASSWORD" in run(*command, status=1).stderr
    error = run(*command, env=os.environ | {"KAFKA_PASSWORD": "hunter2"}, status=1).stderr
    assert "Authentication failed" in error
    assert "hunter2" not in error
    assert (
        "1 change applied"
        in run(*command, env=os.environ | {"KAFKA_PASSWORD": "not-a-secret"}).stderr
    )


def test_a_misspelled_topic_is_named(embedded):
    with pytest.raises(TidemillError, match="has no topic 'nowhere'"):
        stream(CATALOG, embedded, "kafka://127.0.0.1:9092/nowhere")


@pytest.mark.slow
@pytest.mark.alone
def test_a_killed_reader_a_new_partition_and_a_broker_restart(hbase, history):
    topic, events = Topic(2), history.events
    full(CATALOG, hbase, history.snapshot)
    command = "stream", CATALOG, "--store", hbase, "--input", topic.url
    with running(*command, "--on", "beam") as survivor:
        with running(*command, stderr=subprocess.PIPE) as victim:
            for at in range(0, 600, 20):
                topic.send(events[at : at + 20])
                time.sleep(0.3)
            topic.send(events[600:900])
            victim.kill()
            assert "changes applied" in victim.communicate()[1]
        topic.admin.create_partitions([NewPartitions(topic.name, 3)])[topic.name].result()
        SERVER.stop()
        services("start", "kafka")
        topic.producer = Producer(BROKER)
        topic.send(events[900:1200], partition=2)
        topic.send(events[1200:])
        eventually(lambda: not wrong(hbase, history.after), 180)
        assert survivor.poll() is None


def change(id, v, offset):
    source = {"table": "t", "file": "log.1", "pos": offset}
    return json.dumps({"op": "u", "after": {"id": id, "v": v}, "source": source})


def produce(topic, *pairs):
    for id, value in pairs:
        topic.producer.produce(topic.name, value, json.dumps({"id": id}))
    assert topic.producer.flush(30) == 0


def test_a_tombstone_on_a_compacted_topic_is_a_delete(embedded, tmp_path):
    job, topic = copying(tmp_path, "{id: int, v: str}"), Topic(1, **{"cleanup.policy": "compact"})
    full(job, embedded, write(tmp_path / "rows", t_csv="id,v\n1,a\n2,a\n3,a\n"), "log.1:50")
    produce(topic, (3, None), (3, change(3, "a", 40)), (1, None))
    stream(job, embedded, topic.url)
    assert sorted(table(job, embedded)) == [2, 3]
    produce(topic, (2, None))  # alone in its poll
    stream(job, embedded, topic.url)
    assert sorted(table(job, embedded)) == [3]
    produce(topic, (4, change(4, "a", 60)), (4, None), (2, None), (2, change(2, "b", 70)))
    for _ in range(2):
        run(
            "stream", job, "--store", embedded, "--input", topic.url, "--until-idle", "--from-start"
        )
        assert {id: row["v"] for id, row in table(job, embedded).items()} == {2: "b", 3: "a"}


def test_a_topic_that_was_made_again_is_noticed(embedded, tmp_path):
    job, topic = copying(tmp_path, "{id: int, v: str}"), Topic(1)
    produce(topic, (1, change(1, "a", 1)))
    stream(job, embedded, topic.url)
    topic.admin.delete_topics([topic.name])[topic.name].result()
    eventually(lambda: topic.name not in topic.admin.list_topics(timeout=30).topics)
    produce(Topic(1, topic.name), (2, change(2, "a", 2)), (3, change(3, "a", 3)))
    with pytest.raises(TidemillError, match="was deleted and made again"):
        stream(job, embedded, topic.url)


def test_avro_with_a_stand_in_for_the_registry(embedded, tmp_path):
    def record(name, **fields):
        listed = [{"name": field, "type": kind} for field, kind in fields.items()]
        return {"type": "record", "name": name, "fields": listed}

    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    moment = {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    row = record("Value", id="int", price=["null", price], at=[moment, "null"], data="bytes")
    source = record("Source", table="string", file="string", pos="long")
    schema = record(
        "Envelope", before=["null", row], after=["null", "Value"], source=source, op="string"
    )
    after = {"id": 1, "price": Decimal("1.50"), "at": 1_500_000, "data": b"\xff"}
    envelope = {"before": None, "after": after, "source": {"table": "t", "file": "a.1", "pos": 4}}
    fastavro.schemaless_writer(body := io.BytesIO(), schema, envelope | {"op": "c"})
    produce(topic := Topic(1), (1, b"\0\0\0\0\7" + body.getvalue()))

    job = copying(tmp_path, "{id: int, price: decimal, at: timestamp, data: bytes}")
    site = job, "--store", embedded, "--input", topic.url, "--until-idle"
    assert "set `schema.registry.url`" in run("stream", *site, status=1).stderr
    schemas = {"/schemas/ids/7": (200, {"schema": json.dumps(schema)})}
    with serving(lambda request: schemas.get(request.path, (404, {}))) as url:
        write(tmp_path, conf_yaml=f"kafka: {{schema.registry.url: '{url}'}}")
        run("stream", *site, "--conf", tmp_path / "conf.yaml")
    assert table(job, embedded) == {1: after | {"at": datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC)}}
