"""Put the routes, the console and the guard together, and listen."""

import os
import socket
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from tidemill.model.errors import DamagedRow, StoreError, TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning
from tidemill.operations.serve.guard import PAGES, VARIABLE, Guard, is_loopback
from tidemill.operations.serve.routes import routes
from tidemill.operations.serve.service import Service

CONSOLE = Path(__file__).parent / "console"


def run(
    job: Job,
    location: str,
    host: str,
    port: int,
    push: str | None,
    max_lag_s: float,
    tuning: Tuning,
) -> None:
    token = os.environ.get(VARIABLE, "")
    if not (token or is_loopback(host)):
        raise TidemillError(f"other machines could reach {host}: set {VARIABLE} to a secret first")
    if push and not push.startswith(("http://", "https://", "${")):
        raise TidemillError("--push takes the URL of OpenTSDB's HTTP port, as http://HOST:PORT")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise TidemillError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    with listener, closing(Service(job, location, max_lag_s, tuning)) as service:
        service.start(push)
        app = Guard(_app(service), token, is_public=not is_loopback(host))
        name = f"[{host}]" if ":" in host else host
        print(f"serving {job.name} at http://{name}:{listener.getsockname()[1]}", file=sys.stderr)
        # asyncio sets this itself only on sockets that it made, and without it answers wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False)
        uvicorn.Server(config).run([listener])


def _app(service: Service) -> FastAPI:
    # FastAPI's own page for the API loads scripts from elsewhere, so the console has one.
    title = f"Tidemill: {service.state.job.name}"
    app = FastAPI(title=title, version=version("tidemill"), docs_url=None, redoc_url=None)
    app.state.service = service
    app.include_router(routes)
    app.mount("/console", StaticFiles(directory=CONSOLE))
    for path in PAGES:
        app.get(path, include_in_schema=False)(lambda: FileResponse(CONSOLE / "index.html"))

    @app.exception_handler(TidemillError)
    async def refuse(request: Request, error: TidemillError) -> JSONResponse:
        if isinstance(error, StoreError):
            return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})
        return JSONResponse({"detail": str(error)}, 500 if isinstance(error, DamagedRow) else 400)

    @app.exception_handler(RequestValidationError)
    async def correct(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = (f"{' '.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    return app
