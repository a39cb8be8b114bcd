"""Hand an alert over. What an event said is only ever a value, never part of the syntax."""

import re
import smtplib
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from email.message import EmailMessage
from email.utils import formatdate
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from tidemill import web
from tidemill.errors import TidemillError
from tidemill.events.outbox import Alert
from tidemill.job.conf import expand, without_secrets
from tidemill.job.spec import ReceiverSpec
from tidemill.protocol.queue import Item, Queue
from tidemill.stores import Store

TIMEOUT_S = 10


class Receiver:
    def __init__(self, spec: ReceiverSpec, store: Store) -> None:
        self._spec, self._store, self._stack = spec, store, ExitStack()

    def send(self, alert: Alert) -> str | None:
        """Return what went wrong, if anything."""
        ways = {"http": self._post, "https": self._post, "smtp": self._mail, "smtps": self._mail}
        ways |= {"kafka": self._produce, "queue": self._enqueue, "store": self._put}
        try:
            url = expand(self._spec.url)
            ways.get(url.partition("://")[0], self._insert)(url, alert)
        except Exception as error:
            return without_secrets(error, self._spec.model_dump())
        return None

    def close(self) -> None:
        self._stack.close()

    def _post(self, url: str, alert: Alert) -> None:
        parts = urlsplit(url)
        rest = parts.path + f"?{parts.query}" * bool(parts.query)
        # The host is never filled in, so an event cannot choose where the request goes.
        path = _fill(rest, alert, lambda text: quote(text, safe="").replace(".", "%2E"))
        headers = {"Content-Type": "application/json", "Idempotency-Key": alert.id}
        headers |= expand(self._spec.headers)
        target = f"{parts.scheme}://{parts.netloc}{path}"
        web.request(target, headers, msgspec.json.encode(alert), TIMEOUT_S)

    def _mail(self, url: str, alert: Alert) -> None:
        parts, message = urlsplit(url), EmailMessage()
        if not self._spec.to:  # `check` could not see the scheme, if it is in the environment
            raise TidemillError("a mail needs `to`")
        message["From"], message["To"] = expand(self._spec.sender), list(map(expand, self._spec.to))
        message["Subject"] = _fill(self._spec.subject, alert, _one_line)
        message["Message-ID"], message["Date"] = f"<{alert.id}@tidemill>", formatdate()
        message.set_content(msgspec.json.format(msgspec.json.encode(alert)).decode())
        host, port, context = parts.hostname or "", parts.port or 0, ssl.create_default_context()
        with (
            smtplib.SMTP_SSL(host, port, timeout=TIMEOUT_S, context=context)
            if parts.scheme == "smtps"
            else smtplib.SMTP(host, port, timeout=TIMEOUT_S)
        ) as server:
            if parts.username:
                if parts.scheme == "smtp":
                    server.starttls(context=context)
                server.login(unquote(parts.username), unquote(parts.password or ""))
            server.send_message(message)

    def _produce(self, url: str, alert: Alert) -> None:
        outcomes: list[Any] = []
        self._producer.produce(
            urlsplit(url).path.strip("/"),
            msgspec.json.encode(alert),
            alert.id,
            on_delivery=lambda error, _: outcomes.append(error),
        )
        self._producer.flush(2 * TIMEOUT_S)
        if outcomes != [None]:
            raise TidemillError(outcomes[0].str() if outcomes else "Kafka did not answer")

    def _enqueue(self, url: str, alert: Alert) -> None:
        self._queue.write([(alert.id.encode(), Item(msgspec.json.encode(alert)))])

    def _put(self, url: str, alert: Alert) -> None:
        cells = {name.encode(): str(value).encode() for name, value in _columns(alert).items()}
        self._store.put(urlsplit(url).netloc, {alert.id.encode(): cells})

    def _insert(self, url: str, alert: Alert) -> None:
        engine, table = self._database
        with engine.begin() as connection:
            if not connection.execute(table.select().where(table.c.id == alert.id)).first():
                connection.execute(table.insert(), _columns(alert))

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self._store, expand(self._spec.url))

    @cached_property
    def _producer(self) -> Any:
        from confluent_kafka import Producer

        settings = {"message.timeout.ms": TIMEOUT_S * 1000, "log_level": 0}
        brokers = urlsplit(expand(self._spec.url)).netloc
        return Producer(settings | expand(self._spec.settings) | {"bootstrap.servers": brokers})

    @cached_property
    def _database(self) -> Any:
        import sqlalchemy as sql

        engine = sql.create_engine(expand(self._spec.url), poolclass=sql.NullPool)
        table = sql.Table(
            self._spec.table,
            sql.MetaData(),
            sql.Column("id", sql.String(32), primary_key=True),
            sql.Column("rule", sql.String(100)),
            sql.Column("key", sql.Text),
            sql.Column("end_ms", sql.BigInteger),
            sql.Column("values", sql.Text),
        )
        table.create(engine, checkfirst=True)
        self._stack.callback(engine.dispose)
        return engine, table


def _columns(alert: Alert) -> dict[str, Any]:
    parts = msgspec.structs.asdict(alert).items()
    return {n: msgspec.json.encode(v).decode() if isinstance(v, dict) else v for n, v in parts}


def _fill(template: str, alert: Alert, escape: Callable[[str], str]) -> str:
    key = ", ".join(map(str, alert.key.values()))
    known = alert.key | {"id": alert.id, "rule": alert.rule, "key": key, "end_ms": alert.end_ms}
    return re.sub(
        r"\{(\w+)\}", lambda m: escape(str(known[m[1]])) if m[1] in known else m[0], template
    )


def _one_line(text: str) -> str:
    """Nor may it be an encoded word, which a mail library would decode into anything."""
    return "".join(each if each.isprintable() else " " for each in text).replace("=?", "= ?")
