"""Print the table of docs/performance.md. It needs `scripts/services start hbase`."""

import argparse
import tempfile
from functools import partial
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
parser.add_argument("--against", type=Path, help="compare only with this `tidemill` command")
options = parser.parse_args()
parts = [PARTS[name] for name in options.only]
if options.against:
    parts = [partial(catalog.earlier, command=options.against)]

print("| work / baseline | Tidemill | baseline | ratio | target |\n|---|---|---|---|---|")
results = []
with tempfile.TemporaryDirectory() as folder:
    bench = catalog.Bench(Path(folder), options.items, options.runs)
    for part in parts:
        for result in part(bench):
            print(result, flush=True)
            results.append(result)
if options.chart:
    options.chart.write_text(chart.draw([result for result in results if result.target]))
