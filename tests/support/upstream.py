"""The shop's history in the real Kafka, databases and Debezium of scripts/services."""

import json
import uuid
from contextlib import closing

import psycopg
import pymysql
import requests
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.helpers import eventually
from tests.support.shop import FIELDS

BROKER = {"bootstrap.servers": "127.0.0.1:9092"}
MARIADB, MYSQL_8, MYSQL_9, POSTGRES = 3307, 3308, 3309, 5433
TEXT_FIELDS = ("title", "status", "colour", "name", "country")


class Topic:
    def __init__(self, partitions=4, name=None, **config):
        self.name = name or f"t{uuid.uuid4().hex[:10]}"
        self.url = f"kafka://127.0.0.1:9092/{self.name}"
        self.admin, self.producer = AdminClient(BROKER), Producer(BROKER)
        self.admin.create_topics([NewTopic(self.name, partitions, config=config)])[
            self.name
        ].result()

    def send(self, events, **options):
        """Every other message has a key, so one row's changes spread over the partitions."""
        for event in events:
            key = str(event.number) if event.number % 2 else None
            self.producer.produce(self.name, json.dumps(event.debezium()), key, **options)
        assert self.producer.flush(60) == 0


class Database:
    def __init__(self, port=MARIADB):
        self.port, self.name = port, f"d{uuid.uuid4().hex[:10]}"
        self.url = f"mysql://root@127.0.0.1:{port}/{self.name}"
        self.connection = pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True)
        self(f"create database {self.name} charset utf8mb4")
        self(f"use {self.name}")

    def __call__(self, statement, values=None):
        with self.connection.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall()

    def close(self):
        self.connection.close()

    def load(self, shop):
        for table, fields in FIELDS.items():
            columns = ", ".join(f"{f} {'text' if f in TEXT_FIELDS else 'int'}" for f in fields)
            self(f"create table {table} ({columns}, primary key (id))")
            insert = f"insert into {table} values ({', '.join(f'%({f})s' for f in fields)})"
            self.connection.cursor().executemany(insert, list(shop.tables[table].values()))

    def apply(self, event):
        values = ", ".join(f"{field} = %({field})s" for field in FIELDS[event.table])
        where = event.before and f"where id = {event.before['id']}"
        statements = {
            "c": f"insert into {event.table} set {values}",
            "u": f"update {event.table} set {values} {where}",
            "d": f"delete from {event.table} {where}",
        }
        self(statements[event.op], event.after)


class Postgres(Database):
    def __init__(self):
        self.port, self.name = POSTGRES, f"d{uuid.uuid4().hex[:10]}"
        self.url = f"postgresql://postgres@127.0.0.1:{POSTGRES}/{self.name}"
        with psycopg.connect(self.url.replace(self.name, "postgres"), autocommit=True) as first:
            first.execute(f"create database {self.name}")
        self.reconnect()

    def reconnect(self):
        self.connection = psycopg.connect(self.url, autocommit=True)

    def __call__(self, statement, values=None):
        cursor = self.connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else []

    def slots(self, what="slot_name"):
        listed = f"select {what} from pg_replication_slots where database = current_database()"
        return [row[0] for row in self(listed)]

    def close(self):
        """The server has only so many slots."""
        eventually(lambda: not any(self.slots("active")))
        self.slots("pg_drop_replication_slot(slot_name)")
        super().close()


def database(port):
    return Postgres() if port == POSTGRES else Database(port)


class Debezium:
    """A connector for one database, with the settings that docs/how-to/kafka.md asks for."""

    def __init__(self, database, has_schemas=False, name=None, **more):
        self.name, self._database = name or f"c{uuid.uuid4().hex[:10]}", database
        self._url = f"http://127.0.0.1:8083/{self.name}"
        settings = {
            "topic.prefix": self.name,
            "database.hostname": "127.0.0.1",
            "database.port": database.port,
            "snapshot.mode": "no_data",
            "skipped.operations": "none",
            "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
            "poll.interval.ms": 50,
            "heartbeat.interval.ms": 500,
            "converter.schemas.enable": str(has_schemas).lower(),
            "converter.replace.null.with.default": "false",
        }
        if database.port == POSTGRES:
            settings |= {"connector.class": "io.debezium.connector.postgresql.PostgresConnector"}
            settings |= {"database.user": "postgres", "database.dbname": database.name}
            settings |= {"plugin.name": "pgoutput", "slot.name": self.name}
            settings |= {"publication.name": self.name, "include.unknown.datatypes": "true"}
        else:
            settings |= {"connector.class": "io.debezium.connector.mysql.MySqlConnector"}
            settings |= {"database.user": "root", "database.include.list": database.name}
            settings |= {
                "database.server.id": int(self.name[1:8], 16),
                "enable.time.adjuster": "false",
            }
            settings |= {"bigint.unsigned.handling.mode": "precise"}
            settings |= {"database.connectionTimeZone": "UTC", "snapshot.locking.mode": "none"}
            settings["schema.history.internal"] = (
                "io.debezium.relational.history.MemorySchemaHistory"
            )
            settings["schema.history.internal.store.only.captured.databases.ddl"] = "true"
        settings |= {name.replace("_", "."): value for name, value in more.items()}
        requests.put(self._url, "".join(f"{n}={v}\n" for n, v in settings.items()), timeout=60)

    def sent(self):
        answer = requests.get(self._url, timeout=60)
        assert answer.ok, answer.text
        return int(answer.text)

    def topics(self, *tables):
        schema = "public" if self._database.port == POSTGRES else self._database.name
        return "kafka://127.0.0.1:9092/" + ",".join(f"{self.name}.{schema}.{t}" for t in tables)

    def messages(self, table):
        """Return what its topic holds by now, without the tombstones."""
        topic, found = self.topics(table).rpartition("/")[2], []
        self.sent()
        with closing(
            Consumer(BROKER | {"group.id": topic, "enable.partition.eof": True})
        ) as reader:
            left = reader.list_topics(timeout=30).topics.get(topic)
            left = set(left.partitions) if left else set()
            reader.assign([TopicPartition(topic, number, 0) for number in left])
            while left:
                if (message := reader.poll(30)).error():
                    left.discard(message.partition())
                elif message.value():
                    found.append(message.value())
        return found

    def __enter__(self):
        eventually(self.sent)
        if self._database.port == POSTGRES:
            eventually(
                lambda: self.name in self._database.slots("case when active then slot_name end")
            )
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        requests.delete(self._url, timeout=120)
