"""The shop's history in the real Kafka and the real MariaDB of scripts/services."""

import json
import uuid

import pymysql
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.shop import FIELDS

BROKER = {"bootstrap.servers": "127.0.0.1:9092"}
TEXT_FIELDS = ("title", "status", "colour", "name", "country")


class Topic:
    def __init__(self, partitions=4):
        self.name = f"t{uuid.uuid4().hex[:10]}"
        self.url = f"kafka://127.0.0.1:9092/{self.name}"
        self.admin, self.producer = AdminClient(BROKER), Producer(BROKER)
        self.admin.create_topics([NewTopic(self.name, partitions)])[self.name].result()

    def send(self, events, **options):
        """Every other message has a key, so one row's changes spread over the partitions."""
        for event in events:
            key = str(event.number) if event.number % 2 else None
            self.producer.produce(self.name, json.dumps(event.debezium()), key, **options)
        assert self.producer.flush(60) == 0


class Database:
    def __init__(self, port=3307):
        self.name = f"d{uuid.uuid4().hex[:10]}"
        self.url = f"mysql://root@127.0.0.1:{port}/{self.name}"
        self.connection = pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True)
        self(f"create database {self.name}")
        self(f"use {self.name}")

    def __call__(self, statement, values=None):
        with self.connection.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall()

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
