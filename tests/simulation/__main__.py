"""Live some lives. At the first that breaks a promise, print its seed and a short history."""

import argparse
import logging
import os
import sys
import time
from collections import Counter

from tests.simulation.faults import FAULTS, bring_back

parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="the first")
parser.add_argument("--lives", type=int, default=1)
parser.add_argument("--with-fault", choices=FAULTS, help="take the fix of this fault out")
parser.add_argument("--keep-going", action="store_true", help="and print every failure")
parser.add_argument("--history", action="store_true", help="print it for every life")


def main(options):
    if options.with_fault:
        bring_back(options.with_fault)
    from tests.simulation.life import live, plan, shrunk

    logging.disable()
    started, counts = time.monotonic(), Counter()
    for seed in range(options.seed, options.seed + options.lives):
        problem, history, happened = live(seed, steps := plan(seed))
        counts += happened + Counter(lives=1, failures=bool(problem))
        if problem:
            problem, history, _ = live(seed, shrunk(seed, steps))
        if problem or options.history:
            print(f"seed {seed}: {problem or 'fine'}", *history, sep="\n  ", flush=True)
        if problem and not options.keep_going:
            break
    figures = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    print(f"in {time.monotonic() - started:.0f} s: {figures}", file=sys.stderr)
    return 3 if counts["failures"] else 0


if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set would differ from run to run
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
sys.exit(main(parser.parse_args()))
