"""What follows from what: the order of the chains, and what each window must wait for."""

import graphlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tidemill.jobfile.tables import Tables
from tidemill.model.folds import Fold
from tidemill.model.job import Formula, Log, Node, Step, Window
from tidemill.model.periods import RECENT_MIDNIGHT, Periods

EDGES_TRIED = 400


class Order:
    def __init__(
        self,
        known: Tables,
        folds: Mapping[str, Fold],
        chains: Mapping[str, Iterable[Step]],
        roots: Mapping[str, str],
    ) -> None:
        """`roots` names each chain's."""
        self._known, self._document, self._folds = known, known.document, folds
        written = ((step.table, name) for name, steps in chains.items() for step in steps)
        self._writers = {table: name for table, name in written if table not in known.inputs}
        self._reads = {
            name: [roots[name], *(s.read.timeline or s.read.source for s in steps if s.read)]
            for name, steps in chains.items()
        }

    def levels(self) -> list[list[str]]:
        needs = {
            name: [self._writers[read] for read in reads if read in self._writers]
            for name, reads in self._reads.items()
        }
        sorter = graphlib.TopologicalSorter(needs)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle, declared = error.args[1], self._document.section("chains")
            message = f"these chains read each other's tables, or their own: {' -> '.join(cycle)}"
            named = next((name for name in cycle if name in declared), "")
            self._document.report(("chains", named), message, at_key=True)
        levels = []
        while ready := sorter.get_ready():
            levels.append(list(ready))
            sorter.done(*ready)
        return levels

    def check_timers(self, timed: Collection[str]) -> None:
        """They fire in one order: folds, windows, rules. None may feed one of an earlier kind."""
        for chain in self._known.gatherers.values():
            [table] = chain.tables
            if (fold := self._folds.get(table)) and fold.wait is None:
                continue
            where = ("folds", table, "wait") if fold else ("variables", table, "from")
            for read in sorted(self._above(chain.root.name).intersection(timed)):
                self._document.report(
                    where, f"its rows follow from {read}, which has timers of its own"
                )

    def scheduled(self, nodes: Mapping[str, Node], folds: Mapping[str, Fold]) -> dict[str, Node]:
        """Return the nodes with all of their lateness, and with what each awaits."""
        waiting = [name for name, fold in folds.items() if fold.wait is not None]
        found: dict[str, Node] = {}
        above: dict[str, set[str]] = {}
        for name, node in nodes.items():
            reads = [found[read] for read in dict(node.reads)]
            above[name] = {name}.union(*(above[read.name] for read in reads))
            awaits = {each for read in reads for each in read.awaits}
            lateness = max([node.lateness, *(read.lateness for read in reads)])
            if isinstance(node, Log) and not node.source.is_event:
                tables = self._above(node.source.name)
                awaits |= tables.intersection(waiting)
                lateness += max(self._delay(table, node.periods) for table in tables)
            for each in node.references.values() if isinstance(node, Formula) else ():
                awaits |= above[each.variable] if each.is_across_keys else set()
            ordered = tuple(each for each in (*waiting, *nodes) if each in awaits)
            found[name] = replace(node, lateness=lateness, awaits=ordered)
            if isinstance(window := found[name], Window) and isinstance(log := reads[0], Log):
                found[name] = replace(window, log=log)
        return found

    def _above(self, table: str) -> set[str]:
        """Name it, and all the tables and sources that its rows follow from."""
        found, todo = set(), [table]
        while todo:
            if (name := todo.pop()) not in found:
                found.add(name)
                todo += self._reads.get(self._writers.get(name, ""), ())
        return found

    def _delay(self, name: str, windows: Periods) -> int:
        """Return how long after a window's end this table may still be short of its rows."""
        if fold := self._folds.get(name):
            waits = 0 if fold.wait is None else fold.wait + _overhang(fold.periods, windows)
            return waits + fold.gap
        if source := self._known.inputs.get(name):
            return source.options.lateness
        table = self._known.tables.get(name)
        periods = table.group.periods if table and table.group else None
        return _overhang(periods, windows) if periods else 0


def _overhang(periods: Periods, windows: Periods) -> int:
    """Return how far a period may reach past the end of a window that it begins in."""
    end, longest = RECENT_MIDNIGHT, 0
    for _ in range(EDGES_TRIED):
        end = windows.end(end)
        longest = max(longest, periods.end(end - 1) - end)
    return longest
