"""Turn one chain's steps into a checked DAG."""

import graphlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tidemill.jobfile.code import Code
from tidemill.jobfile.document import Document, Where
from tidemill.jobfile.subchains import Placed
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.executor import Executor
from tidemill.model.folds import Fold
from tidemill.model.job import Step
from tidemill.model.schemas import SourceSchema, Table, history_of
from tidemill.model.spec import Pace, StepSpec
from tidemill.model.wiring import Read, Shape, Wiring


@dataclass(frozen=True)
class Flow:
    """The values under one name."""

    shape: Shape
    scope: tuple[str, ...] = ()
    """The steps above that make several records of one."""
    round: int = 0


BROKEN = Flow(Shape(is_broken=True))


@dataclass
class ChainChecker:
    document: Document
    code: Code
    sources: Mapping[str, SourceSchema | None]
    tables: Mapping[str, Table | None]
    root: str
    timeline: Callable[[str], Fold]
    _placed: Mapping[str, Placed] = field(default_factory=dict)
    _in_cycles: set[str] = field(default_factory=set)

    def check(self, placed: Mapping[str, Placed]) -> tuple[Step, ...]:
        """Return the steps in running order, leaving out any that have mistakes."""
        self._placed = placed
        source = self.sources.get(self.root)
        shape = Shape(source.types, source.key.fields, is_root=True) if source else BROKEN.shape
        flows = {self.root: Flow(shape)}
        steps = [
            self._wire(name, spec, flows) for name in self._order() if (spec := placed[name].spec)
        ]
        return tuple(sorted(filter(None, steps), key=lambda step: step.round))

    def _at(self, step: str, *where: str | int) -> Where:
        return *self._placed[step].where, *where

    def _order(self) -> list[str]:
        makers: dict[str, str | None] = {self.root: None}
        for name, step in self._placed.items():
            for output in step.outputs:
                if makers.setdefault(output, name) != name:
                    message = f"{output!r} already names other records in this chain; rename one"
                    self.document.report(self._at(name), message, at_key=True)

        needs: dict[str, list[str]] = {name: [] for name in self._placed}
        for name, step in self._placed.items():
            for index, wanted in enumerate(step.inputs):
                if maker := makers.get(wanted):
                    needs[name].append(maker)
                elif wanted not in makers:
                    message = unknown("input", wanted, makers.keys() - {name})
                    if wanted in self.sources:
                        message = f"{wanted!r} is another source; read it with lookup or children"
                    self.document.report(self._at(name, "input", index), message)
        while True:
            try:
                return list(graphlib.TopologicalSorter(needs).static_order())
            except graphlib.CycleError as error:
                cycle = error.args[1]
                message = f"these steps feed each other: {' -> '.join(cycle)}; change one input"
                self.document.report(self._at(cycle[1], "input"), message)
                needs[cycle[1]].remove(cycle[0])
                self._in_cycles.update(cycle)

    def _wire(self, name: str, spec: StepSpec, flows: dict[str, Flow]) -> Step | None:
        try:
            executor = self.code.executor(spec.use)
        except TidemillError as error:
            self.document.report(self._at(name, "use"), str(error))
            return None
        given, pace = dict(spec.model_extra or {}), None
        if inspect.iscoroutinefunction(executor.execute):
            paced = {option: given.pop(option) for option in Pace.model_fields if option in given}
            pace = self.document.validate(Pace, paced, self._at(name))
        params = self._params(name, given, executor)
        if not self._fits(name, spec, executor) or params is None:
            return None

        inputs = [flows.get(each, BROKEN) for each in self._placed[name].inputs]
        shapes = [flow.shape for flow in inputs]
        wiring = Wiring(
            lambda option, message: self.document.report(self._at(name, option), message),
            self.root,
            self.sources,
            self.tables,
            spec.input,
            shapes,
            params,
            self.document.data.get("expressions") == "sql",
        )
        shape = executor.wire(wiring)
        outputs = tuple(self._placed[name].outputs)
        if len(outputs) > 1 and (shape or wiring.read or wiring.table):
            wiring.report("output", f"{spec.use} has one output")

        scope = max((flow.scope for flow in inputs), key=len)
        if any(flow.scope != scope[: len(flow.scope)] for flow in inputs):
            wiring.report("input", "these inputs were exploded apart; explode one below the other")
        many = inspect.isgeneratorfunction(executor.execute)
        if many and hasattr(executor.execute, "takes_batches"):
            wiring.report("use", "a batch executor returns a list; it cannot be a generator")
        if inspect.isasyncgenfunction(executor.execute):
            wiring.report("use", "an async executor cannot yield; return a list, and explode it")
        round_ = max(flow.round for flow in inputs)
        flow = Flow(shape or Shape(), (*scope, name) if many else scope, round_ + bool(wiring.read))
        flows.update(dict.fromkeys(outputs, BROKEN if name in self._in_cycles else flow))
        return Step(
            name=name,
            use=spec.use,
            create=executor,
            params=params,
            inputs=tuple(self._placed[name].inputs),
            outputs=outputs,
            many=many,
            depths=tuple(len(flow.scope) for flow in inputs),
            round=round_,
            read=self._as_stored(wiring.read, wiring),
            table=wiring.table,
            pace=pace,
        )

    def _as_stored(self, read: Read | None, wiring: Wiring) -> Read | None:
        if not read or not (source := self.sources.get(read.source)):
            return read
        read = replace(read, fields=tuple(map(source.options.stored_name, read.fields)))
        try:
            return self._of_the_past(read, source) if read.as_of else read
        except ValueError as error:
            wiring.report("as_of", str(error))
            return None

    def _of_the_past(self, read: Read, source: SourceSchema) -> Read:
        """Turn it to where the past is kept: a source's versions, or a total's timeline."""
        if source.options.history:
            self._check_history_lasts(source)
            name = history_of(source.name)
            versions = Read(name, source.stored.key.fields, children=True, own=False, as_of=True)
            return (
                replace(versions, fields=read.fields, then=versions) if read.children else versions
            )
        if source.is_event:
            raise ValueError(f"the events of {source.name} never change: leave `as_of` out")
        if not source.table:
            raise ValueError(
                f"give the source {source.name} a `history`, to keep its past versions"
            )
        if read.children or not source.table.group or source.table.group.rank:
            raise ValueError("of the job's own tables, only a total has a past, for `lookup`")
        timeline = self.timeline(source.name)
        return replace(read, source=timeline.table.root.name, timeline=timeline.name)

    def _check_history_lasts(self, source: SourceSchema) -> None:
        """Any root may be built again, so it must expire before the versions that it reads."""
        root, history = self.sources.get(self.root), source.options.history
        origin = root and root.origin and self.sources.get(root.origin)
        keep = origin.options.keep if origin else None
        if root and isinstance(history, int) and not (keep and keep < history):
            events = f", or give {origin.name} a shorter `keep`" if origin else ""
            raise ValueError(
                f"rows of {root.name} would outlast the `history` of {source.name}: make that "
                f"`forever`{events}"
            )

    def _params(
        self, name: str, given: dict[str, Any], executor: type[Executor]
    ) -> dict[str, Any] | None:
        if executor.Params is None:
            return given
        known = executor.Params.model_fields
        for option in given.keys() - known.keys():
            message = unknown("option", option, [*known, *StepSpec.model_fields])
            self.document.report(self._at(name, option), message, at_key=True)
            del given[option]
        params = self.document.validate(executor.Params, given, self._at(name))
        return None if params is None else dict(params)

    def _fits(self, name: str, spec: StepSpec, executor: type[Executor]) -> bool:
        parameters = list(inspect.signature(executor.execute).parameters.values())
        if not isinstance(inspect.getattr_static(executor, "execute"), staticmethod | classmethod):
            del parameters[0]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        least = sum(p.default is p.empty for p in named)
        endless = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        if least <= len(spec.input) and (endless or len(spec.input) <= len(named)):
            return True
        count = f"{least} or more" if endless else f"{least} to {len(named)}"
        count = str(least) if least == len(named) and not endless else count
        takes = f"{count} input{'s' * (count != '1')} ({', '.join(p.name for p in named)})"
        message = f"{spec.use} takes {takes}, but is given {len(spec.input)}"
        self.document.report(self._at(name, "input"), message)
        return False
