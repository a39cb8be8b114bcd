"""Receivers of rows, read back with their own clients."""

import json
import sqlite3
import uuid
from contextlib import closing

import requests
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.helpers import catalog_with, eventually
from tests.support.upstream import BROKER, MARIADB, MYSQL_8, POSTGRES, Topic, database

EVERY_TYPE = {"id": "str", "n": "int", "f": "float", "d": "decimal", "cents": "decimal(2)"}
EVERY_TYPE |= {"yes": "bool", "data": "bytes", "day": "date", "at": "timestamp", "more": "json"}
EVERY_TYPE |= {"select": "str"}
NASTY = "=1+1'); drop table out;--\r\n\"%s:name\\ 茶🙂 "
ODD_ROWS = [
    {"id": NASTY, "n": -(2**63), "f": 0.1, "d": "-12345678901234567890.0000000001"}
    | {"cents": "0.10", "yes": False, "data": "/wA=", "day": "1066-10-14"}
    | {"at": "2026-03-29T01:30:00.000001Z", "more": {"a": [{"b": "2026-01-01"}]}, "select": NASTY},
    {
        "id": "a",
        "select": "",
        "f": 1e300,
        "d": "1.50",
        "more": {"x": 0.9053558666731177, "y": 0.21659939713061338},
    },
    {"id": "A", "select": "'=x"},
    {"id": "a ", "select": "NULL"},
    {"id": "../_doc/x?y#z"},
]


def sending_catalog(folder, **receivers):
    """Write the catalog job, with these URLs as the receivers of its table."""
    job = catalog_with(folder, "row_per: item", f"row_per: item\n    send: {list(receivers)}")
    listed = {name: {"url": url} for name, url in receivers.items()}
    with (job / "job.yaml").open("a") as file:
        file.write(f"receivers: {json.dumps(listed)}\n")
    return job


def sending_copy(folder, fields, key="id", table=None, **receivers):
    """Write a job whose table `out` is a copy of its source `t`, and goes to these receivers."""
    job = {"name": "copy", "sources": {"t": {"key": key, "fields": fields}}}
    job["tables"] = {"out": {"row_per": "t", "fields": fields}}
    job["tables"]["out"] |= ({"send": list(receivers)} if receivers else {}) | (table or {})
    job["chains"] = {"t": {"save": {"use": "put", "input": "t", "table": "out"}}}
    job["receivers"] = {n: r if type(r) is dict else {"url": r} for n, r in receivers.items()}
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder


class Index:
    def __init__(self):
        self.name = f"i{uuid.uuid4().hex[:10]}"
        self.url = f"opensearch://127.0.0.1:9200/{self.name}"
        self._session = requests.Session()

    def __call__(self, method, path="", body=None):
        url = f"http://127.0.0.1:9200/{self.name}{path}"
        return self._session.request(method, url, json=body, timeout=60).json()

    def search(self, query):
        self("POST", "/_refresh")
        found = self("POST", "/_search", {"size": 10_000, "query": query})
        return [hit["_source"] for hit in found.get("hits", {}).get("hits", ())]

    def rows(self, table=None):
        return {row["id"]: row for row in self.search({"match_all": {}})}

    def lose(self, table=None):
        self("DELETE")

    def close(self):
        self.lose()
        self._session.close()


class CompactedTopic(Topic):
    def __init__(self):
        eager = {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.01"}
        super().__init__(3, **{"cleanup.policy": "compact"} | eager)

    def last_values(self):
        settings = BROKER | {"group.id": self.name, "enable.partition.eof": True}
        with closing(Consumer(settings)) as reader:
            left, last = set(reader.list_topics(self.name, 30).topics[self.name].partitions), {}
            reader.assign([TopicPartition(self.name, number, OFFSET_BEGINNING) for number in left])
            while left:
                if (message := reader.poll(30)).error():
                    left.discard(message.partition())
                else:
                    last[message.key()] = message.value()
        return last

    def rows(self, table=None):
        rows = map(json.loads, filter(None, self.last_values().values()))
        return {row["id"]: row for row in rows}

    def lose(self, table=None):
        self.admin.delete_topics([self.name])[self.name].result()

    def purge(self):
        """Kafka deletes records only from a topic whose policy allows it."""
        policy = ConfigEntry(
            "cleanup.policy", "delete", incremental_operation=AlterConfigOpType.SET
        )
        altered = ConfigResource("topic", self.name, incremental_configs=[policy])
        self.admin.incremental_alter_configs([altered])[altered].result()
        numbers = self.admin.list_topics(self.name, 30).topics[self.name].partitions
        ends = [TopicPartition(self.name, number, OFFSET_END) for number in numbers]
        eventually(lambda: not any(e.exception() for e in self.admin.delete_records(ends).values()))

    def close(self):
        self.admin = self.producer = None


class Sqlite:
    def __init__(self, path):
        self.url = f"sqlite:///{path}"
        self.connection = sqlite3.connect(path, 30, isolation_level=None)

    def __call__(self, statement):
        return self.connection.execute(statement).fetchall()

    def close(self):
        self.connection.close()


class Tables:
    def __init__(self, db):
        self.db, self.url, self.close = db, db.url, db.close

    def rows(self, table="catalog"):
        with closing(self.db.connection.cursor()) as cursor:
            try:
                cursor.execute(f"select * from {table}")
            except Exception as error:
                assert "no such table" in str(error) or "exist" in str(error)
                return {}
            names = [column[0] for column in cursor.description]
            rows = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
        for row in (row for row in rows if isinstance(row.get("colours"), str)):
            row["colours"] = json.loads(row["colours"])
        return {row[names[0]]: row for row in rows}

    def lose(self, table="catalog"):
        self.db(f"drop table {table}")


def receiver(kind, folder):
    ports = {"postgresql": POSTGRES, "mysql": MYSQL_8, "mariadb": MARIADB}
    if kind in ("opensearch", "kafka"):
        return Index() if kind == "opensearch" else CompactedTopic()
    return Tables(database(ports[kind]) if kind in ports else Sqlite(folder / f"{kind}.db"))
