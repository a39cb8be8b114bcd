"""Try a job's logic on what the store holds, before it takes effect. Nothing is written."""

from collections.abc import Iterable, Mapping
from contextlib import closing

from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.core.events.firing import work_out
from tidemill.model.errors import StepError
from tidemill.model.job import Chain, Formula, Window
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME
from tidemill.state import recent
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import RootLetter
from tidemill.stores.readonly import ReadOnly

RANGES, ROWS = 10, 50


def try_chains(state: State, chains: Iterable[Chain], floors: Mapping[str, bytes]) -> None:
    """Build a few hundred roots of each chain. One that is a dead letter already may fail."""
    known = {(e.source, e.key) for e in DeadLetters(state) if isinstance(e, RootLetter)}

    def refuse(error: StepError) -> None:
        if (error.source, error.key) not in known:
            raise error

    with closing(Builder(context := _read_only(state))) as builder:
        for chain in chains:
            ranges = context.mirror.ranges(context.mirror.prefixes[chain.root.name], 1)
            for edges in ranges[:: -(-len(ranges) // RANGES)]:
                rows = state.scan(*edges, ROWS * max(1, RANGES // len(ranges)))
                builder.compute(chain, rows, floors, refuse)


def try_windows(state: State) -> None:
    """Work out the latest window of each variable and rule."""
    job, context = state.job, _read_only(state)
    latest = max((recent.last_end(state, n) for n in job.nodes if n in job.tables), default=0)
    for node in job.nodes.values():
        if isinstance(node, Window | Formula) and (end := node.periods.start(latest)) > 0:
            for shard in range(job.shards):
                work_out(context, node, shard, {end: END_OF_TIME})


def _read_only(state: State) -> Context:
    return Context(state.job, ReadOnly(state.store), Tuning())
