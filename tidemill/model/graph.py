"""A job as boxes and arrows, for Mermaid and for the console."""

from collections.abc import Collection
from typing import Literal

import msgspec

from tidemill.model.job import Job, Window
from tidemill.model.schemas import declared_name


class Box(msgspec.Struct, frozen=True):
    id: str
    kind: Literal["source", "step", "table", "variable", "rule", "upstream", "audit", "receiver"]
    name: str
    use: str = ""
    label: str = ""
    """Its name in the metrics."""


class Arrow(msgspec.Struct, frozen=True):
    start: str
    end: str
    is_read: bool = False


class Graph(msgspec.Struct, frozen=True):
    boxes: list[Box]
    arrows: list[Arrow]


def graph(job: Job) -> Graph:
    # Numbered, since a name such as `end` means something to Mermaid.
    tables = {name: f"table{n}" for n, name in enumerate(job.tables)}
    sources = tables | {name: f"source{n}" for n, name in enumerate(job.inputs)}
    boxes = {sources[name]: Box(sources[name], "source", name, label=name) for name in job.inputs}
    for name, id in tables.items():
        if name in job.rules:
            boxes[id] = Box(id, "rule", name, label=name)
        else:
            boxes[id] = Box(id, "variable" if name in job.nodes else "table", name, label=name)
    arrows: list[Arrow] = []
    for chain in job.chains.values():
        makers = {(root := chain.root.name): sources[root]}
        for n, step in enumerate(chain.steps):
            id = tables[step.name] if step.is_implied else f"{sources[root]}_step{n}"
            box = boxes.get(id) or Box(id, "step", step.name, step.use)
            boxes[id] = msgspec.structs.replace(box, label=chain.label(step))
            arrows += [Arrow(makers[name], id) for name in step.inputs]
            if step.read:
                read = declared_name(step.read.timeline or step.read.source)
                arrows.append(Arrow(sources[read], id, is_read=True))
            if step.table:
                arrows.append(Arrow(id, tables[declared_name(step.table)]))
            makers |= dict.fromkeys(step.outputs, id)
    for name, timed in job.nodes.items():
        starts = [sources[timed.log.source.name]] if isinstance(timed, Window) else []
        starts += (tables[read] for read in dict(timed.reads) if read in tables)
        arrows += [Arrow(start, tables[name]) for start in starts]
    late = (name for name in job.events if f"{name}_late" in tables)
    arrows += [Arrow(sources[name], tables[f"{name}_late"]) for name in late]
    return Graph(
        [*boxes.values()], [each for each in dict.fromkeys(arrows) if each.start != each.end]
    )


def with_surroundings(job: Job, audited: Collection[str]) -> Graph:
    """Add what the job reads from and sends to, and the audit of each of these upstreams."""
    boxes, arrows = (drawn := graph(job)).boxes, drawn.arrows
    ids = {(box.kind == "source", box.name): box.id for box in boxes if box.kind != "step"}
    for n, name in enumerate(job.upstreams):
        fed = [s.name for s in job.inputs.values() if name in s.upstreams and not s.options.poll]
        boxes += [Box(f"upstream{n}", "upstream", name or "input", label=name)] * bool(fed)
        arrows += (Arrow(f"upstream{n}", ids[True, source]) for source in fed)
        if fed and name in audited:
            boxes.append(Box(f"audit{n}", "audit", f"audit {name}".strip(), label=name))
            arrows.append(Arrow(f"upstream{n}", f"audit{n}"))
    for n, name in enumerate(job.receivers):
        boxes.append(Box(f"receiver{n}", "receiver", name, label=name))
        senders = [table.name for table in job.tables.values() if name in table.send]
        senders += (rule for rule, each in job.rules.items() if name in each.options.send)
        arrows += (Arrow(ids[False, each], f"receiver{n}") for each in dict.fromkeys(senders))
    return Graph(boxes, arrows)


def mermaid(job: Job) -> str:
    shapes, drawn = {"source": '[("{0}")]', "step": '("{0}<br>{1}")'}, graph(job)
    lines = [b.id + shapes.get(b.kind, '[["{0}"]]').format(b.name, b.use) for b in drawn.boxes]
    lines += [f"{a.start} {'-.->' if a.is_read else '-->'} {a.end}" for a in drawn.arrows]
    return "\n    ".join(["flowchart LR", *lines])
