"""Every route. Their docstrings and parameters make the OpenAPI page."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector

from tidemill.core.runner import blamed
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.graph import graph
from tidemill.model.job import Rule
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.operations import thresholds
from tidemill.operations.explain import explain
from tidemill.operations.letters import describe
from tidemill.operations.metrics import metrics
from tidemill.operations.serve.service import Service
from tidemill.operations.serve.tables import TableReader, narrowed, values_of
from tidemill.state import recent
from tidemill.state.letters import DeadLetters
from tidemill.state.rows import RowCodec

MAX_ROWS = 1000
MAX_LETTER_CHARACTERS = 2000

routes = APIRouter()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=MAX_ROWS, description="The most to return.")]


@routes.get("/tables", tags=["data"])
def tables(service: Served) -> Response:
    """The tables, each with its key and its fields."""
    found = {
        name: {"key": table.key.fields, "fields": {f: t.name for f, t in table.types.items()}}
        for name, table in service.state.job.tables.items()
    }
    return _json(found)


@routes.get("/tables/{table}/rows/{key:path}", tags=["data"])
def row(
    service: Served,
    table: str,
    key: str,
    newest: Annotated[int | None, Query(ge=1, description="Only this many entries.")] = None,
    since: Annotated[str | None, Query(description="Only entries from this time on.")] = None,
    until: Annotated[str | None, Query(description="Only entries before this time.")] = None,
) -> Response:
    """One row, as `export` prints it. Put | between the fields of a key."""
    schema = _table(service, table)
    if (record := TableReader(service, schema).get([key])[0]) is None:
        raise HTTPException(404, f"{table} has no row {key}")
    line = RowCodec(schema).line(narrowed(schema, record, newest, since, until))
    return Response(line, media_type="application/json")


@routes.get("/tables/{table}/rows", tags=["data"])
def rows(
    service: Served,
    table: str,
    key: Annotated[
        list[str] | None, Query(max_length=MAX_ROWS, description="Repeat it for each row.")
    ] = None,
    under: Annotated[str | None, Query(description="The first fields of the key.")] = None,
    after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    limit: Limit = 100,
) -> Response:
    """Many rows: those with these keys, null where there is none; or else a page of a scan."""
    reader = TableReader(service, _table(service, table))
    if key:
        return _json({"rows": reader.get(key)})
    records, cursor = reader.page(under, after, limit)
    return _json({"rows": records, "next": cursor})


@routes.get("/variables/{name}/latest", tags=["data"])
def latest(
    service: Served,
    name: str,
    key: Annotated[str | None, Query(description="The values of its `by`, if it has one.")] = None,
) -> Response:
    """The row of a variable's latest window that had this key. For a rule, its latest alert."""
    job = service.state.job
    if name not in (known := job.nodes.keys() & job.tables.keys()):
        raise HTTPException(404, unknown("variable", name, known))
    node = job.nodes[name]
    if len(values_of(node.key, key, is_escaped=True) if key else ()) != len(node.key.fields):
        raise HTTPException(400, f"`key` takes the values of ({', '.join(node.key.fields)})")
    if (
        record := TableReader(service, job.tables[name]).latest(key or None, node.periods.length)
    ) is None:
        raise HTTPException(404, f"{name} has no row for this key")
    return _json(record)


@routes.get("/queries/{name}", tags=["data"])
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
        return _json(found.answer(read, found.options(given)))
    except TidemillError:
        raise
    except Exception as error:
        problem = blamed(error, found.function.__module__)
        raise HTTPException(500, f"query {name} failed: {problem}") from error


@routes.put("/rules/{rule}/thresholds", tags=["data"])
def put_thresholds(
    service: Served, rule: str, records: Annotated[list[dict[str, Any]], Body()]
) -> Response:
    """Store thresholds, each with the key's fields, `time` and `threshold`. Needs the token."""
    state = service.reach()
    return _json({"stored": thresholds.write(state, rule, records)})


@routes.head("/health", include_in_schema=False)
@routes.get("/health", tags=["operations"])
async def health(service: Served) -> Response:
    """200 while this server reaches its store, and otherwise 503."""
    service.reach()
    return _json({"ok": True})


@routes.get("/status", tags=["operations"])
async def status(service: Served) -> Response:
    """What `tidemill status --json` prints."""
    service.reach()
    return _json(service.latest[0])


@routes.get("/metrics", tags=["operations"])
def prometheus(service: Served) -> Response:
    """The metrics of all workers, for Prometheus."""

    class Latest(Collector):
        def collect(self) -> Any:
            return metrics(*service.latest)

    service.reach()
    return Response(generate_latest(Latest()), media_type=CONTENT_TYPE_LATEST)


@routes.get("/history", tags=["operations"])
async def history(
    service: Served, after: Annotated[int, Query(description="A time in ms.")] = 0
) -> Response:
    """Lag and throughput over the last 15 minutes, or since this server started."""
    return _json([sample for sample in list(service.history) if sample.time > after])


@routes.get("/graph", tags=["operations"])
def job_graph(service: Served) -> Response:
    """The job's sources, steps and tables, and the arrows between them."""
    return _json(graph(service.state.job))


@routes.get("/tables/{table}/explain/{key:path}", tags=["operations"])
def explanation(service: Served, table: str, key: str) -> Response:
    """What `tidemill explain --json` prints."""
    state = service.runnable()
    if not state.stored():
        raise HTTPException(404, "the store holds nothing of this job yet")
    return _json(explain(state, table, values_of(_table(service, table).key, key)))


@routes.get("/dead-letters", tags=["operations"])
def dead_letters(service: Served, limit: Limit = 100) -> Response:
    """The records that runs passed by, with long texts cut short."""
    state = service.reach()
    letters = map(describe, islice(DeadLetters(state), limit))
    return _json([{n: text[:MAX_LETTER_CHARACTERS] for n, text in e.items()} for e in letters])


@routes.get("/recent", tags=["operations"])
def newest_rows(service: Served) -> Response:
    """The newest rows of each variable, and the newest alerts of each rule."""
    state = service.reach()
    job, found = state.job, dict[str, Any](variables={}, alerts={})
    for name in (name for name in job.tables if name in job.nodes or name in job.absences):
        is_rule = name in job.absences or isinstance(job.nodes[name], Rule)
        found["alerts" if is_rule else "variables"][name] = recent.newest(state, name)
    return _json(found)


def _table(service: Service, name: str) -> Table:
    if name not in (known := service.state.job.tables):
        raise HTTPException(404, unknown("table", name, known))
    return known[name]


def _json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
