"""Put the steps of each subchain in the place of the step that uses it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tidemill.jobfile.document import Document, Where
from tidemill.model.errors import unknown
from tidemill.model.spec import StepSpec, SubchainSpec


class Placed(NamedTuple):
    """A step, with its inputs and outputs as the whole chain names them."""

    spec: StepSpec | None
    where: Where
    inputs: list[str]
    outputs: list[str]


def lay_out(
    document: Document,
    subchains: Mapping[str, SubchainSpec | None],
    steps: Mapping[str, Any],
    where: Where,
    outer: Mapping[str, str],
    prefix: str = "",
    within: tuple[str, ...] = (),
) -> Iterator[tuple[str, Placed]]:
    """Yield each step by name: one inside a subchain is OUTER.INNER. `outer` renames values."""
    for name, raw in steps.items():
        at = (*where, name)
        spec = document.validate(StepSpec, raw, at)
        inputs = [outer.get(each, prefix + each) for each in (spec.input if spec else ())]
        outputs = [outer.get(each, prefix + each) for each in (spec and spec.output) or [name]]
        if not spec or spec.use not in subchains:
            yield f"{prefix}{name}", Placed(spec, at, inputs, outputs)
        elif (used := subchains[spec.use]) and _fits(document, spec, used, at, within):
            names = dict(zip([*used.input, *used.output], [*inputs, *outputs], strict=True))
            inside = "subchains", spec.use, "steps"
            yield from lay_out(
                document,
                subchains,
                used.steps,
                inside,
                names,
                f"{prefix}{name}.",
                (*within, spec.use),
            )
        else:
            yield f"{prefix}{name}", Placed(None, at, [], outputs)


def _fits(
    document: Document, step: StepSpec, used: SubchainSpec, at: Where, within: tuple[str, ...]
) -> bool:
    problems: list[tuple[Where, str]] = []
    if step.use in within:
        problems.append(((*at, "use"), f"the subchain {step.use!r} uses itself"))
    for key, given, wanted in (
        ("input", step.input, used.input),
        ("output", step.output, used.output),
    ):
        if len(given or [at]) != len(wanted):
            problems.append(
                ((*at, key), f"{step.use} has the {key}s ({', '.join(wanted)}): name as many")
            )
    problems += [
        ((*at, option), "a subchain takes no options") for option in step.model_extra or ()
    ]
    made = set()
    for name, raw in used.steps.items():
        output = (raw.get("output") if isinstance(raw, dict) else None) or name
        made |= set(map(str, output)) if isinstance(output, list) else {str(output)}
    for name in set(used.output) - made:
        problems.append((("subchains", step.use, "output"), unknown("output", name, made)))
    for problem in problems:
        document.report(*problem)
    return not problems
