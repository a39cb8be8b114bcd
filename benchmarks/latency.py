"""Time a line's way from a file into HBase: python -m benchmarks.latency [beam|local] [SAMPLES]"""

import json
import random
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import happybase

from tests.helpers import CATALOG, run, running
from tests.shop import Event, Shop


def main(on: str = "beam", samples: str = "300") -> None:
    shop, prefix = Shop(10_000), f"b{uuid.uuid4().hex[:10]}"
    site = CATALOG, "--store", f"hbase://127.0.0.1:9090/{prefix}", "--input"
    delays, bare = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection,
        Path(folder, "log").open("w", buffering=1) as log,
    ):
        run("full", *site, shop.snapshot(Path(folder, "snapshot")))
        table = connection.table("catalog")
        with running("stream", *site, log.name, "--on", on) as stream:
            for number in range(int(samples) + 1):
                before = shop.tables["item"][number + 1]
                after = before | {"title": f"probe {number}", "status": "on_sale"}
                started = time.perf_counter()
                print(json.dumps(Event(number, "item", before, after).debezium()), file=log)
                while table.row(str(after["id"])).get(b"d:title") != after["title"].encode():
                    assert stream.poll() is None
                    time.sleep(0.002)
                delays.append(time.perf_counter() - started)

                started = time.perf_counter()
                table.put("bare", {"d:title": after["title"]})
                table.row("bare")
                bare.append(time.perf_counter() - started)
                time.sleep(random.uniform(0, 0.15))

    del delays[0]  # it waited for the stream to start
    cuts, floor = statistics.quantiles(delays, n=100), statistics.median(bare)
    print(f"{on}: median {cuts[49]:.3f} s, p99 {cuts[98]:.3f} s, worst {max(delays):.3f} s")
    print(f"the median is {cuts[49] / floor:.0f}x a bare put and get ({floor:.4f} s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
