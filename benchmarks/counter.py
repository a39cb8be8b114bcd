"""Count requests by address and minute in HBase, by hand. It counts a repeat twice.

python -m benchmarks.counter PREFIX FILE
"""

import json
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import happybase
from Hbase_thrift import TIncrement  # made by happybase

BATCH = 100_000


def main(prefix: str, path: str) -> None:
    connection = happybase.Connection("127.0.0.1", table_prefix=prefix)
    connection.create_table("per_ip", {"d": {}})
    name = connection.table("per_ip").name
    with Path(path).open("rb") as file:
        while events := list(map(json.loads, islice(file, BATCH))):
            hits = Counter((each["ip"], (each["time"] // 60_000 + 1) * 60_000) for each in events)
            # happybase's own counter_inc would make a call for each.
            steps = [
                TIncrement(name, f"{ip}|{end}".encode(), b"d:hits", n)
                for (ip, end), n in hits.items()
            ]
            for at in range(0, len(steps), 2000):
                connection.client.incrementRows(steps[at : at + 2000])


if __name__ == "__main__":
    main(*sys.argv[1:])
