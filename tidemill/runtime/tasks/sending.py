"""The tasks that carry a table's rows elsewhere: to receivers, replicas and files."""

import uuid
from collections.abc import Iterator
from contextlib import closing

from tidemill.connectors.files.exports import ENDINGS, Layout, write_part
from tidemill.core import filling
from tidemill.core.delivery import PAGE_ROWS, Delivery
from tidemill.core.sink import replicas
from tidemill.core.writer import Writer
from tidemill.model.errors import ReceiverError
from tidemill.model.records import Record
from tidemill.runtime.stream.rows import of_shards
from tidemill.runtime.tasks.task import Task
from tidemill.state.rows import RowCodec


class ReceiverTask(Task, frozen=True):
    """It ends well even if its receiver fails, so that the others' tasks go on."""

    receiver: str

    def run(self, writer: Writer) -> Iterator[None]:
        with closing(Delivery(writer.context, writer.state.job.routes[self.receiver])) as delivery:
            try:
                yield from self._send(delivery)
            except ReceiverError as error:
                kind = "refused" if error.is_lasting else "failed"
                writer.counts[f"{kind} {self.receiver}:{error}"] = 1

    def _send(self, delivery: Delivery) -> Iterator[None]:
        raise NotImplementedError


class SweepReceiver(ReceiverTask, frozen=True, tag="SweepReceiver"):
    def _send(self, delivery: Delivery) -> Iterator[None]:
        return filling.sweep(delivery)


class SendRange(ReceiverTask, frozen=True, tag="SendRange"):
    start: bytes
    stop: bytes | None

    def _send(self, delivery: Delivery) -> Iterator[None]:
        return filling.send_range(delivery, self.start, self.stop)


class SendOutbox(ReceiverTask, frozen=True, tag="SendOutbox"):
    shard: int
    shards: int

    def _send(self, delivery: Delivery) -> Iterator[None]:
        for page in delivery.outbox.pages(PAGE_ROWS * self.shards):
            if ours := of_shards(page, [self.shard], self.shards):
                delivery.send_page(ours)
            yield


class TableRange(Task, frozen=True):
    table: str
    start: bytes
    stop: bytes | None

    def _pages(self, writer: Writer) -> Iterator[list[Record]]:
        codec = RowCodec(writer.state.job.tables[self.table], writer.state)
        size = writer.context.tuning.page_rows
        for page in writer.state.store.pages(self.table, self.start, self.stop, size):
            yield [codec.record(row, cells) for row, cells in page.items()]


class FillReplica(TableRange, frozen=True, tag="FillReplica"):
    since: int
    nonce: int
    """So that a dump which is run again does it again. The replica may have lost its data."""

    def run(self, writer: Writer) -> Iterator[None]:
        state = writer.state
        [replica] = replicas(state, writer.context.tuning, [state.job.tables[self.table]]).values()
        with closing(replica):
            yield from replica.fill(state.store, self.start, self.stop, self.since)


class MeasureDecimals(TableRange, frozen=True, tag="MeasureDecimals"):
    """Find the places that some fields need. A column of Parquet has one scale."""

    fields: list[str]

    def run(self, writer: Writer) -> Iterator[None]:
        for records in self._pages(writer):
            for field in self.fields:
                exponents = (r[field].as_tuple().exponent for r in records if r[field] is not None)
                writer.counts[f"places {field}:{-min(exponents, default=0)}"] = 1
            yield


class Export(TableRange, frozen=True, tag="Export"):
    """Each attempt writes a file of its own. Only one that it reports at its end counts."""

    folder: str
    number: int
    layout: Layout

    def run(self, writer: Writer) -> Iterator[None]:
        table = writer.state.job.tables[self.table]
        name = f"part-{self.number:05}-{uuid.uuid4().hex[:8]}{ENDINGS[self.layout.format]}"
        for count in write_part(f"{self.folder}/{name}", table, self.layout, self._pages(writer)):
            writer.counts["exported"] += count
            yield
        writer.counts[f"part:{name}"] = 1
