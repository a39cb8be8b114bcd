"""On the PYTHONPATH of any release, it notes each write to HBase in the file $MUTATIONS."""

import os
from pathlib import Path

from thriftpy2.thrift import TClient

send = TClient._send


def counted(client, call, **arguments):
    rows = len(arguments.get("rowBatches", ())) or call in ("checkAndPut", "atomicIncrement")
    if rows:
        with Path(os.environ["MUTATIONS"]).open("a", encoding="utf-8") as file:
            file.write(f"{rows:d}\n")
    send(client, call, **arguments)


TClient._send = counted
