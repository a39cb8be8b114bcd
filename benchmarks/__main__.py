"""Print the table of docs/performance.md. It needs `scripts/services start hbase`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import catalog, chart, engines, events, features, latency, operations

PARTS = {
    "by-hand": catalog.by_hand,
    "peers": engines.peers,
    "containers": catalog.containers,
    "latency": latency.latency,
    "scale": catalog.scale,
    "events": events.events,
    "operations": operations.operations,
    "features": features.features,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--items", type=int, default=100_000, help="and as many changes")
parser.add_argument("--runs", type=int, default=3, help="to take the median of")
parser.add_argument("--chart", type=Path, help="an SVG file to draw the targets in")
options = parser.parse_args()

print("| work / baseline | Tidemill | baseline | ratio | target |\n|---|---|---|---|---|")
results = []
with tempfile.TemporaryDirectory() as folder:
    bench = catalog.Bench(Path(folder), options.items, options.runs)
    for name in options.only:
        for result in PARTS[name](bench):
            print(result, flush=True)
            results.append(result)
if options.chart:
    options.chart.write_text(chart.draw([result for result in results if result.target]))
