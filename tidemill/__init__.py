"""Run one job as a full dump and as a stream, and get the same table."""

from tidemill.errors import TidemillError
from tidemill.executor import DROP, Executor, batch
from tidemill.job import load_job
from tidemill.schema import Record
from tidemill.stores import open_store
from tidemill.stream.worker import Worker
from tidemill.watch.meter import count

__all__ = [
    "DROP",
    "Executor",
    "Record",
    "TidemillError",
    "Worker",
    "batch",
    "count",
    "load_job",
    "open_store",
]
