"""What the routes share: their parameters, and how they answer."""

from typing import Annotated, Any

import msgspec
from fastapi import Depends, HTTPException, Query, Request, Response

from tidemill.model.errors import unknown
from tidemill.model.schemas import Table
from tidemill.operations.serve.service import Service

MAX_ROWS = 1000


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=MAX_ROWS, description="The most to return.")]
Offset = Annotated[int, Query(ge=0, description="How many to pass over.")]
Since = Annotated[str, Query(description="From this time on, as 2026-07-17 14:05 or 2h ago.")]
Until = Annotated[str, Query(description="Up to this time.")]


def table_named(service: Service, name: str) -> Table:
    if name not in (known := service.state.job.tables):
        raise HTTPException(404, unknown("table", name, known))
    return known[name]


def as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
