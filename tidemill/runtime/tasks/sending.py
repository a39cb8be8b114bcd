"""The tasks that carry a table's rows to receivers and replicas."""

from collections.abc import Iterator
from contextlib import closing

from tidemill.core import filling
from tidemill.core.delivery import PAGE_ROWS, Delivery
from tidemill.core.sink import replicas
from tidemill.core.writer import Writer
from tidemill.model.errors import ReceiverError
from tidemill.runtime.tasks.task import Task
from tidemill.state.outbox import of_shards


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


class FillReplica(Task, frozen=True, tag="FillReplica"):
    table: str
    start: bytes
    stop: bytes | None
    since: int
    nonce: int
    """So that a dump which is run again does it again. The replica may have lost its data."""

    def run(self, writer: Writer) -> Iterator[None]:
        state = writer.state
        [replica] = replicas(state, writer.context.tuning, [state.job.tables[self.table]]).values()
        with closing(replica):
            yield from replica.fill(state.store, self.start, self.stop, self.since)
