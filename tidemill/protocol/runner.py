"""Run a chain's executors over a page of roots. Nothing here touches the store."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from tidemill.errors import StepError, TidemillError
from tidemill.executor import DROP, Executor
from tidemill.job.model import Chain, Read, Step
from tidemill.schema import Record

# A value's lineage is its root's key, then its index in each step above that gave several.
Lineage = tuple[Any, ...]
Column = dict[Lineage, Any]


class Reader(Protocol):
    def ask(self, read: Read, root: bytes, wanted: Any) -> Any:
        """Note what a root wants, and return a token for it."""

    def fetch(self) -> None:
        """Read all that has been asked for."""

    def answer(self, read: Read, token: Any) -> Any: ...


class Runner:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._executors: dict[str, Executor] = {}
        self._cleanups = ExitStack()
        self.watch: Callable[[Mapping[str, Column]], None] | None = None
        """Called with all the values of each run."""

    def run(
        self, roots: Mapping[bytes, Record], reader: Reader, put: Callable[[str, bytes, Any], None]
    ) -> None:
        """Pass the roots through every step, and call `put(table, root, record)` for each row."""
        columns = {self.chain.root.name: {(key,): record for key, record in roots.items()}}
        for _, steps in groupby(self.chain.steps, key=lambda step: step.round):
            waiting = []
            for step in steps:
                column = self._execute(step, [columns[name] for name in step.inputs])
                columns |= self._split(step, column)
                try:
                    if step.read:
                        waiting.append((step.read, column))
                        for at, wanted in column.items():
                            column[at] = reader.ask(step.read, at[0], wanted)
                    elif step.table:
                        for at, record in column.items():
                            if record is not None:
                                put(step.table, at[0], record)
                except (TidemillError, TypeError, ValueError) as error:
                    raise self._failure(step, at, error) from error
            reader.fetch()
            for read, column in waiting:
                for at, token in column.items():
                    column[at] = reader.answer(read, token)
        if self.watch:
            self.watch(columns)

    def close(self) -> None:
        self._executors.clear()
        self._cleanups.close()

    def _execute(self, step: Step, inputs: list[Column]) -> Column:
        lineages, values = _line_up(inputs, step.depths)
        if not lineages:
            return {}
        execute = self._executor(step).execute
        results: list[Any] = []
        try:
            if hasattr(execute, "takes_batches"):
                results = self._execute_batch(step, execute, lineages, values)
            elif step.many:
                results.extend(map(list, map(execute, *values)))
            else:
                results.extend(map(execute, *values))
            if len(results) < len(lineages):
                raise RuntimeError("StopIteration was raised")  # which ends a map quietly
        except StepError:
            raise
        except Exception as error:
            raise self._failure(step, lineages[len(results)], error) from error
        pairs = zip(lineages, results, strict=True)
        if step.many:
            return {(*at, n): v for at, many in pairs for n, v in enumerate(many) if v is not DROP}
        return {at: value for at, value in pairs if value is not DROP}

    def _execute_batch(
        self, step: Step, execute: Callable[..., Any], lineages: list[Lineage], values: list[Any]
    ) -> list[Any]:
        try:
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
        for at, result in column.items():
            if not isinstance(result, tuple) or len(result) != len(step.outputs):
                problem = f"expected a tuple of ({', '.join(step.outputs)})"
                raise self._failure(step, at, TidemillError(problem))
        return {
            name: {at: result[n] for at, result in column.items() if result[n] is not DROP}
            for n, name in enumerate(step.outputs)
        }

    def _executor(self, step: Step) -> Executor:
        if step.name not in self._executors:
            try:
                executor = step.create()
                executor.init(dict(step.params))
            except Exception as error:
                raise self._failure(step, None, error) from error
            self._executors[step.name] = executor
            self._cleanups.callback(self._clean_up, step, executor)
        return self._executors[step.name]

    def _clean_up(self, step: Step, executor: Executor) -> None:
        try:
            executor.cleanup()
        except Exception as error:
            raise self._failure(step, None, error) from error

    def _failure(self, step: Step, at: Lineage | None, error: Exception) -> StepError:
        root = self.chain.root
        where = f" on {root.name} {root.key.describe(at[0])}" if at else ""
        what = str(error)
        if not isinstance(error, TidemillError):
            line = next(_own_lines(error, step.use), "")
            what = f"{type(error).__name__}: {error}{line}"
        return StepError(
            f"step {step.name!r} failed{where}: {what}", root.name, at[0] if at else b"", step.name
        )


def _line_up(inputs: list[Column], depths: Sequence[int]) -> tuple[list[Lineage], list[list[Any]]]:
    """Pair the inputs' values by lineage. One from above an explode goes with each below it."""
    deepest = inputs[depths.index(max(depths))]
    lineages = list(deepest)
    for column, depth in zip(inputs, depths, strict=True):
        if column is not deepest and not deepest.keys() <= column.keys():
            lineages = [at for at in lineages if at[: depth + 1] in column]
    pairs = zip(inputs, depths, strict=True)
    return lineages, [[column[at[: depth + 1]] for at in lineages] for column, depth in pairs]


def _own_lines(error: Exception, use: str) -> Iterator[str]:
    """Yield the lines of the step's own module that the error passed through, innermost first."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == use.partition(":")[0]:
            yield f" ({Path(frame.f_code.co_filename).name}:{line})"
