"""The routes that say how the job is doing."""

import heapq
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector

from tidemill.model.graph import with_surroundings
from tidemill.model.times import now_ms
from tidemill.operations.explain import explain
from tidemill.operations.history import entries
from tidemill.operations.letters import describe
from tidemill.operations.metrics import metrics
from tidemill.operations.serve.routes.shared import Limit, Offset, Served, as_json, table_named
from tidemill.operations.serve.tables import values_of
from tidemill.state.letters import DeadLetters

MAX_LETTER_CHARACTERS = 2000

routes = APIRouter(tags=["operations"])


@routes.head("/health", include_in_schema=False)
@routes.get("/health")
async def health(service: Served) -> Response:
    """200 while this server reaches its store, and otherwise 503."""
    service.reach()
    return as_json({"ok": True})


@routes.get("/status")
async def status(service: Served) -> Response:
    """What `tidemill status --json` prints."""
    service.reach()
    answer = as_json(found := service.latest[0])
    answer.headers["Age"] = str(max(0, now_ms() - found.time) // 1000)
    return answer


@routes.get("/server")
async def server(service: Served, request: Request) -> Response:
    """The job that this server is for, and whether control is on."""
    return as_json({"job": service.state.job.name, "control": bool(request.app.state.runs)})


@routes.get("/jobs")
def jobs(request: Request) -> Response:
    """Every job in the store, with its health."""
    return as_json(request.app.state.jobs.listed())


@routes.get("/metrics")
def prometheus(service: Served) -> Response:
    """The metrics of all workers, for Prometheus."""

    class Latest(Collector):
        def collect(self) -> Any:
            return metrics(*service.latest)

    service.reach()
    return Response(generate_latest(Latest()), media_type=CONTENT_TYPE_LATEST)


@routes.get("/history")
async def history(
    service: Served, after: Annotated[int, Query(description="A time in ms.")] = 0
) -> Response:
    """Lag and throughput over the last 15 minutes, or since this server started."""
    return as_json([sample for sample in list(service.history) if sample.time > after])


@routes.get("/commands")
def commands(service: Served, offset: Offset = 0, limit: Limit = 100) -> Response:
    """A page of what `tidemill history --json` prints, and how many entries there are."""
    found = entries(service.reach())
    return as_json({"count": len(found), "rows": found[offset : offset + limit]})


@routes.get("/graph")
def job_graph(service: Served) -> Response:
    """The job's upstreams, sources, steps, tables and receivers, and the arrows between them."""
    audit = service.latest[0].audit
    return as_json(with_surroundings(service.state.job, audit.lag_s if audit else ()))


@routes.get("/tables/{table}/explain/{key:path}")
def explanation(service: Served, table: str, key: str) -> Response:
    """What `tidemill explain --json` prints."""
    state = service.runnable()
    if not state.stored():
        raise HTTPException(404, "the store holds nothing of this job yet")
    found = explain(state, table, values_of(table_named(service, table).key, key))
    if service.has_other_files():
        whose = "the store's" if service.tuning.live else "the files as this server found them"
        found.caveats.append(
            f"The job's files differ from the store's version of it. This goes by {whose}."
        )
    return as_json(found)


@routes.get("/dead-letters")
def dead_letters(service: Served, offset: Offset = 0, limit: Limit = 100) -> Response:
    """The records that runs passed by, the newest first. `is_cut` marks one with a long text."""
    dated = DeadLetters(service.reach()).dated()
    found = list[dict[str, Any]]()
    for time, letter in heapq.nlargest(offset + limit, dated, key=lambda each: each[0])[offset:]:
        whole = describe(letter)
        cut = {name: text[:MAX_LETTER_CHARACTERS] for name, text in whole.items()}
        found.append(cut | {"time": time or None, "is_cut": cut != whole})
    return as_json(found)


@routes.get("/dead-letters/{id}")
def dead_letter(service: Served, id: str) -> Response:
    """One of them, whole."""
    if not (letter := DeadLetters(service.reach()).get(id)):
        raise HTTPException(404, f"no dead letter has the id {id!r}")
    return as_json(describe(letter))
