"""Draw a job as a Mermaid flowchart."""

from tidemill.job.model import Job, Window


def mermaid(job: Job) -> str:
    # Numbered nodes, since a name such as `end` means something to Mermaid.
    sources = {name: f"source{n}" for n, name in enumerate(job.sources)}
    sources |= {n: f"table{list(job.tables).index(n)}" for n in sources if n not in job.inputs}
    tables = {name: f"table{n}" for n, name in enumerate(job.tables)}
    lines = [f'{node}[("{name}")]' for name, node in sources.items() if name in job.inputs]
    lines += [f'{node}[["{name}"]]' for name, node in tables.items()]
    for root, chain in job.chains.items():
        makers = {root: sources[root]}
        for n, step in enumerate(chain.steps):
            node = f"{sources[root]}_step{n}"
            lines.append(f'{node}("{step.name}<br>{step.use}")')
            lines += [f"{makers[name]} --> {node}" for name in step.inputs]
            if step.read:
                lines.append(f"{sources[step.read.source]} -.-> {node}")
            if step.table:
                lines.append(f"{node} --> {tables[step.table]}")
            makers |= dict.fromkeys(step.outputs, node)
    for name, timed in job.nodes.items():
        starts = [sources[timed.log.source.name]] if isinstance(timed, Window) else []
        starts += (tables[read] for read in dict(timed.reads) if read in tables)
        lines += [f"{start} --> {tables[name]}" for start in starts]
    return "\n    ".join(["flowchart LR", *lines])
