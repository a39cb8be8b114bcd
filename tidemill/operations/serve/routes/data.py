"""The routes that read tables, variables and alerts."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Query, Request, Response

from tidemill.core.runner import blamed
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.job import Job, Node, Rule
from tidemill.model.records import Record
from tidemill.model.times import END_OF_TIME, parse_time
from tidemill.operations import thresholds
from tidemill.operations.serve.routes.shared import (
    MAX_ROWS,
    Limit,
    Offset,
    Served,
    Since,
    Until,
    as_json,
    table_named,
)
from tidemill.operations.serve.series import VariableReader
from tidemill.operations.serve.tables import TableReader, narrowed
from tidemill.state import recent
from tidemill.state.rows import RowCodec

routes = APIRouter(tags=["data"])

After = Annotated[str | None, Query(description="The `next` of the page before.")]
Starts = Annotated[str | None, Query(description="The text that the key begins with.")]
By = Annotated[str | None, Query(description="The values of its `by`, if it has one.")]


@routes.get("/tables")
def tables(service: Served) -> Response:
    """The tables, each with its kind, its key and its fields."""
    job = service.state.job
    found = {
        name: {
            "kind": _kind(job, name),
            "has_threshold": isinstance(rule := job.rules.get(name), Rule) and rule.has_threshold,
            "key": table.key.fields,
            "fields": {field: kind.name for field, kind in table.types.items()},
        }
        for name, table in job.tables.items()
    }
    return as_json(found)


@routes.get("/tables/{table}/rows/{key:path}")
def row(
    service: Served,
    table: str,
    key: str,
    newest: Annotated[int | None, Query(ge=1, description="Only this many entries.")] = None,
    since: Annotated[str | None, Query(description="Only entries from this time on.")] = None,
    until: Annotated[str | None, Query(description="Only entries before this time.")] = None,
) -> Response:
    """One row, as `export` prints it. Put | between the fields of a key."""
    schema = table_named(service, table)
    if (record := TableReader(service, schema).get([key])[0]) is None:
        raise HTTPException(404, f"{table} has no row {key}")
    line = RowCodec(schema).line(narrowed(schema, record, newest, since, until))
    return Response(line, media_type="application/json")


@routes.get("/tables/{table}/rows")
def rows(
    service: Served,
    table: str,
    key: Annotated[
        list[str] | None, Query(max_length=MAX_ROWS, description="Repeat it for each row.")
    ] = None,
    under: Annotated[str | None, Query(description="The first fields of the key.")] = None,
    starts: Starts = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """Many rows: those with these keys, null where there is none; or else a page of a scan."""
    reader = TableReader(service, table_named(service, table))
    if key:
        return as_json({"rows": reader.get(key)})
    if starts is not None and under is not None:
        raise HTTPException(400, "give `starts` or `under`, and not both")
    if starts is None:
        records, cursor = reader.page(under, after, limit)
    else:
        records, cursor = reader.search(starts, after, limit)
    return as_json({"rows": records, "next": cursor})


@routes.get("/variables/{name}/latest")
def latest(service: Served, name: str, key: By = None) -> Response:
    """The row of a variable's latest window that had this key. For a rule, its latest alert."""
    if (record := VariableReader(service, _node(service.state.job, name)).latest(key)) is None:
        raise HTTPException(404, f"{name} has no row for this key")
    return as_json(record)


@routes.get("/variables/{name}/keys")
def keys(
    service: Served, name: str, starts: Starts = None, after: After = None, limit: Limit = 20
) -> Response:
    """A page of a variable's keys, each as the row of its latest window."""
    reader = VariableReader(service, _node(service.state.job, name))
    records, cursor = reader.keys(starts or "", after, limit)
    return as_json({"rows": records, "next": cursor})


@routes.get("/variables/{name}/series")
def series(
    service: Served, name: str, key: By = None, since: Since = "", until: Until = ""
) -> Response:
    """One key's windows, by default its last 120, with the thresholds and alerts of its rules."""
    reader = VariableReader(service, _node(service.state.job, name))
    return as_json(reader.series(key, *(parse_time(t) if t else None for t in (since, until))))


@routes.get("/rules/{rule}/alerts")
def alerts(
    service: Served,
    request: Request,
    rule: str,
    starts: Starts = None,
    since: Since = "",
    until: Until = "",
    offset: Offset = 0,
    limit: Limit = 100,
) -> Response:
    """A page of a rule's alerts, the newest first, and how many there are."""
    if rule not in (known := service.state.job.rules):
        raise HTTPException(404, unknown("rule", rule, known))
    times = parse_time(since) if since else 0, parse_time(until) if until else END_OF_TIME
    return as_json(request.app.state.alerts.page(rule, starts or "", times, offset, limit))


@routes.get("/recent")
def newest_rows(service: Served) -> Response:
    """The newest rows of each variable, and the newest alerts of each rule."""
    state = service.reach()
    job, found = state.job, dict[str, Any](variables={}, alerts={})
    for name in (name for name in job.tables if name in job.nodes or name in job.absences):
        found["alerts" if name in job.rules else "variables"][name] = recent.newest(state, name)
    return as_json(found)


@routes.get("/queries/{name}")
def query(service: Served, name: str, request: Request) -> Response:
    """What one of the job's `queries` answers. The parameters are those of its function."""
    job, given = service.runnable().job, request.query_params.multi_items()
    if not (found := job.queries.get(name)):
        raise HTTPException(404, unknown("query", name, job.queries))
    if len(given) > MAX_ROWS:
        raise HTTPException(400, f"a query takes at most {MAX_ROWS} values")

    def read(table: str, keys: Sequence[Sequence[Any]]) -> list[Record | None]:
        return TableReader(service, job.table(table)).get_values(keys)

    try:
        return as_json(found.answer(read, found.options(given)))
    except TidemillError:
        raise
    except Exception as error:
        problem = blamed(error, found.function.__module__)
        raise HTTPException(500, f"query {name} failed: {problem}") from error


@routes.get("/rules/{rule}/thresholds")
def get_thresholds(service: Served, rule: str, limit: Limit = 100) -> Response:
    """A rule's floating thresholds, in the order of their keys and times."""
    return as_json(thresholds.listed(service.reach(), rule, limit))


@routes.put("/rules/{rule}/thresholds")
def put_thresholds(
    service: Served, rule: str, records: Annotated[list[dict[str, Any]], Body()]
) -> Response:
    """Store thresholds, each with the key's fields, `time` and `threshold`. Needs the token."""
    return as_json({"stored": thresholds.write(service.reach(), rule, records)})


def _kind(job: Job, name: str) -> str:
    if name in job.rules or name in job.nodes:
        return "rule" if name in job.rules else "variable"
    return "total" if job.tables[name].group or name in job.folds else "table"


def _node(job: Job, name: str) -> Node:
    if name not in (known := job.nodes.keys() & job.tables.keys()):
        raise HTTPException(404, unknown("variable", name, known))
    return job.nodes[name]
