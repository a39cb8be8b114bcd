"""Run a chain's executors over a page of roots. Only `Lookups` touches the store."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import compress, groupby
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.core.activity import Call
from tidemill.core.context import Context
from tidemill.core.lookups import Lookups
from tidemill.core.meter import counting, micros_since
from tidemill.model.errors import StepError, TidemillError, described
from tidemill.model.executor import DROP, Executor
from tidemill.model.job import Chain, Step
from tidemill.model.records import Record

if TYPE_CHECKING:
    from tidemill.core.asynchronous import Loop

# A value's lineage is its root's key, then its index in each step above that gave several.
Lineage = tuple[Any, ...]


class Column(NamedTuple):
    """The values under one name. Columns that lost no record share one list of lineages."""

    lineages: list[Lineage]
    values: list[Any]


Watch = Callable[[Step | None, Mapping[str, Column], float], None]
"""The hook for tracing. Called first, and after each step: with all values, and µs each."""


class Runner:
    """One chain's executors, each made when first needed. A failure names its step and root."""

    def __init__(self, chain: Chain, context: Context) -> None:
        self.chain, self._counts, self._activity = chain, context.counts, context.activity
        self._executors: dict[tuple[str, ...], Executor] = {}
        self._cleanups = ExitStack()

    def run(
        self,
        roots: Mapping[bytes, Record],
        lookups: Lookups,
        puts: Mapping[str, Callable[[bytes, Any], None]],
        watch: Watch | None = None,
    ) -> None:
        """Pass the roots through every step, and call `puts[table](root, record)` for each row."""
        columns = {self.chain.root.name: Column([(key,) for key in roots], list(roots.values()))}
        counting.set(self._counts)
        if watch:
            watch(None, columns, 0)
        for _, steps in groupby(self.chain.steps, key=lambda step: step.round):
            waiting = []
            for step in steps:
                started = perf_counter_ns()
                lineages, values = _line_up([columns[name] for name in step.inputs], step.depths)
                column = self._execute(step, lineages, values)
                columns |= self._split(step, column)
                if step.read:
                    keys = [at[0] for at in column.lineages]
                    asking = lookups.ask(step.read, keys, column.values)
                    asked = self._each(step, column.lineages, asking)
                    waiting.append((step, column, asked, len(lineages), micros_since(started)))
                    continue
                if step.table:
                    keys = [at[0] for at in column.lineages]
                    self._each(step, column.lineages, map(puts[step.table], keys, column.values))
                self._done(step, watch, columns, len(lineages), micros_since(started))
            started = perf_counter_ns()
            lookups.fetch()
            share = micros_since(started) // max(1, len(waiting))
            for step, column, asked, calls, micros in waiting:
                assert step.read
                started = perf_counter_ns()
                answers = lookups.answer(step.read, asked)
                if not isinstance(answers, list):
                    answers = self._each(step, column.lineages, answers)
                if answers and (found := getattr(self._executor(step), "found", None)):
                    answers = self._each(step, column.lineages, map(found, column.values, answers))
                column.values[:] = answers
                self._done(step, watch, columns, calls, micros + share + micros_since(started))

    def close(self) -> None:
        self._executors.clear()
        self._cleanups.close()

    def _done(
        self,
        step: Step,
        watch: Watch | None,
        columns: Mapping[str, Column],
        calls: int,
        micros: int,
    ) -> None:
        label = self.chain.label(step)
        self._counts[f"step calls:{label}"] += calls
        self._counts[f"step micros:{label}"] += micros
        if watch:
            watch(step, columns, micros / max(1, calls))

    def _execute(self, step: Step, lineages: list[Lineage], values: list[list[Any]]) -> Column:
        if not lineages:
            return Column([], [])
        execute = self._executor(step).execute
        if hasattr(execute, "takes_batches"):
            if step.pace:
                execute = partial(self._loop.call, step.pace, execute)
            results = self._execute_batch(step, execute, lineages, values)
        elif step.pace:
            results = self._each(step, lineages, self._loop.map(step.pace, execute, values))
        elif step.many:
            lists = self._each(step, lineages, map(list, map(execute, *values)))
            pairs = zip(lineages, lists, strict=True)
            lineages = [(*at, n) for at, many in pairs for n in range(len(many))]
            results = [value for many in lists for value in many]
        else:
            results = self._each(step, lineages, map(execute, *values))
        return _undropped(lineages, results)

    def _each(self, step: Step, lineages: list[Lineage], lazy: Iterable[Any]) -> list[Any]:
        """Take a result for each lineage. How many there are so far tells which one failed."""
        results: list[Any] = []
        try:
            with self._calling(Call(self.chain, step, lineages, results)):
                results.extend(lazy)
            if len(results) < len(lineages):
                raise RuntimeError("StopIteration was raised")  # which ends a map quietly
        except Exception as error:
            raise self._failure(step, lineages[len(results)], error) from error
        return results

    def _execute_batch(
        self, step: Step, execute: Callable[..., Any], lineages: list[Lineage], values: list[Any]
    ) -> list[Any]:
        try:
            with self._calling(Call(self.chain, step)):
                results = list(execute(*map(list, values)))
        except Exception as error:
            if len(lineages) == 1:
                raise self._failure(step, lineages[0], error) from error
            # Halve the batch until the record at fault stands alone.
            for half in slice(len(lineages) // 2), slice(len(lineages) // 2, None):
                self._execute_batch(step, execute, lineages[half], [each[half] for each in values])
            raise self._failure(step, None, error) from error
        if len(results) != len(lineages):
            problem = (
                f"gave {len(results)} results for {len(lineages)} records; use DROP to drop one"
            )
            raise self._failure(step, None, TidemillError(problem))
        return results

    def _split(self, step: Step, column: Column) -> dict[str, Column]:
        if len(step.outputs) == 1:
            return {step.outputs[0]: column}
        for at, result in zip(*column, strict=True):
            if not isinstance(result, tuple) or len(result) != len(step.outputs):
                problem = f"expected a tuple of ({', '.join(step.outputs)})"
                raise self._failure(step, at, TidemillError(problem))
        return {
            name: _undropped(column.lineages, [result[n] for result in column.values])
            for n, name in enumerate(step.outputs)
        }

    @cached_property
    def _loop(self) -> "Loop":
        from tidemill.core.asynchronous import Loop  # asyncio is slow to import

        loop = Loop()
        self._cleanups.callback(loop.close)
        return loop

    def _executor(self, step: Step) -> Executor:
        if step.outputs not in self._executors:
            with self._blaming(step):
                executor = step.create()
                if step.pace:
                    self._loop.settle(None)  # opened first, so that it closes last
                self._settle(executor.init(dict(step.params)))  # type: ignore[func-returns-value]
            self._executors[step.outputs] = executor
            self._cleanups.callback(self._clean_up, step, executor)
        return self._executors[step.outputs]

    def _clean_up(self, step: Step, executor: Executor) -> None:
        with self._blaming(step):
            self._settle(executor.cleanup())  # type: ignore[func-returns-value]

    def _settle(self, result: Any) -> None:
        if inspect.isawaitable(result):
            self._loop.settle(result)

    @contextmanager
    def _blaming(self, step: Step) -> Iterator[None]:
        try:
            with self._calling(Call(self.chain, step)):
                yield
        except Exception as error:
            raise self._failure(step, None, error) from error

    @contextmanager
    def _calling(self, call: Call) -> Iterator[None]:
        """Run an executor's own code."""
        self._activity.call = None if call.step.pace else call  # an async step has a timeout
        try:
            yield
        except SystemExit as exit:
            raise TidemillError(f"it called sys.exit({exit.code!r})") from exit
        finally:
            self._activity.call = None

    def _failure(self, step: Step, at: Lineage | None, error: Exception) -> StepError:
        self._counts[f"step errors:{self.chain.label(step)}"] += 1
        root = self.chain.root
        where = f" on {root.name} {root.key.describe(at[0])}" if at else ""
        problem = f"step {step.name!r} failed{where}: {blamed(error, step.use)}"
        return StepError(problem, self.chain.name, at[0] if at else b"", step.name)


def _undropped(lineages: list[Lineage], values: list[Any]) -> Column:
    if all(kept := [value is not DROP for value in values]):
        return Column(lineages, values)
    return Column(list(compress(lineages, kept)), list(compress(values, kept)))


def _line_up(inputs: list[Column], depths: Sequence[int]) -> tuple[list[Lineage], list[list[Any]]]:
    """Pair the inputs' values by lineage. One from above an explode goes with each below it."""
    lineages = inputs[depths.index(max(depths))].lineages
    if all(column.lineages is lineages for column in inputs):
        return lineages, [column.values for column in inputs]
    found = [(dict(zip(*c, strict=True)), d + 1) for c, d in zip(inputs, depths, strict=True)]
    for values, size in found:
        lineages = [at for at in lineages if at[:size] in values]
    return lineages, [[values[at[:size]] for at in lineages] for values, size in found]


def blamed(error: BaseException, use: str) -> str:
    """Describe an error in a user's code, with the innermost line of its own module."""
    if isinstance(error, TidemillError):
        return str(error)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == use.partition(":")[0]:
            return f"{described(error)} ({Path(frame.f_code.co_filename).name}:{line})"
    return described(error)
