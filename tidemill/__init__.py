"""Run one job as a full dump and as a stream, and get the same table."""

import sys

from tidemill.core.feed import Batch as Batch
from tidemill.core.feed import Feed
from tidemill.core.feed import Input as Input
from tidemill.core.meter import count
from tidemill.core.sink import Sink, Update
from tidemill.core.source import Source
from tidemill.formats.message import Message
from tidemill.jobfile.load import load_job
from tidemill.model.errors import Rejected, TidemillError
from tidemill.model.executor import DROP, Executor, batch
from tidemill.model.queries import QueryTables
from tidemill.model.records import Record
from tidemill.runtime.container import Container
from tidemill.runtime.session import Session
from tidemill.runtime.stream.worker import Worker
from tidemill.runtime.work import Work
from tidemill.stores import Store, open_store

__all__ = [
    "DROP",
    "Container",
    "Executor",
    "Feed",
    "Message",
    "QueryTables",
    "Record",
    "Rejected",
    "Session",
    "Sink",
    "Source",
    "Store",
    "TidemillError",
    "Update",
    "Work",
    "Worker",
    "batch",
    "count",
    "load_job",
    "open_store",
]

# Plugins for Tidemill 0.1 had to take their base classes from these modules.
for _old in "stream.feed", "formats.event", "run.container", "run.session", "run.work":
    sys.modules[f"tidemill.{_old}"] = sys.modules[__name__]
