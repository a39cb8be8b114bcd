"""Print the table of docs/concepts/performance.md. It needs `scripts/services start hbase`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import (
    catalog,
    chart,
    console,
    engines,
    events,
    features,
    latency,
    learning,
    less_work,
    operations,
    release,
    secured,
)

PARTS = {
    "by-hand": catalog.by_hand,
    "peers": engines.peers,
    "containers": catalog.containers,
    "latency": latency.latency,
    "differences": less_work.differences,
    "hot-key": less_work.hot_key,
    "scale": less_work.scale,
    "churn": less_work.churn,
    "events": events.events,
    "learning": learning.learning,
    "operations": operations.operations,
    "console": console.console,
    "secured": secured.secured,
    "features": features.features,
}
BESIDE_A_RELEASE = {"release": release.throughput, "release-latency": release.latency}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=[*BESIDE_A_RELEASE, *PARTS])
parser.add_argument("--items", type=int, default=100_000, help="and as many changes")
parser.add_argument("--runs", type=int, default=3, help="to take the median of")
parser.add_argument("--chart", type=Path, help="an SVG file to draw the targets in")
parser.add_argument("--against", type=Path, help="the `tidemill` command of another release")
options = parser.parse_args()
beside = {name: partial(part, command=options.against) for name, part in BESIDE_A_RELEASE.items()}
known = (beside if options.against else {}) | PARTS
if set(options.only or ()) - known.keys():
    parser.error("a comparison with a release needs --against")
parts = [known[name] for name in options.only or known]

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
