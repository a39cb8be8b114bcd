"""Put the routes, the console and the guard together, and listen."""

import os
import socket
import sys
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from tidemill.model.errors import DamagedRow, StoreError, TakenOver, TidemillError
from tidemill.model.job import Job
from tidemill.operations.serve.alerts import Alerts
from tidemill.operations.serve.guard import PAGES, VARIABLE, Guard, is_loopback, read_control_token
from tidemill.operations.serve.jobs import Jobs
from tidemill.operations.serve.routes import control, data, watching
from tidemill.operations.serve.runs import Runs
from tidemill.operations.serve.service import Service
from tidemill.runtime.profile import Profile

CONSOLE = Path(__file__).parent / "console"


def run(
    job: Job,
    profile: Profile,
    location: str,
    address: tuple[str, int],
    push: str | None,
    max_lag_s: float,
    controls: bool,
) -> None:
    (host, port), token = address, os.environ.get(VARIABLE, "")
    if not (token or is_loopback(host)):
        raise TidemillError(f"other machines could reach {host}: set {VARIABLE} to a secret first")
    control_token = read_control_token(token) if controls else ""
    if push and not push.startswith(("http://", "https://", "${")):
        raise TidemillError("--push takes the URL of OpenTSDB's HTTP port, as http://HOST:PORT")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise TidemillError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    with listener, ExitStack() as stack:
        service = Service(job, location, max_lag_s, profile.conf.worker)
        stack.enter_context(closing(service)).start(push)
        runs = stack.enter_context(closing(Runs(service, profile, location))) if controls else None
        app = Guard(_app(service, runs), token, control_token, is_public=not is_loopback(host))
        name = f"[{host}]" if ":" in host else host
        print(f"serving {job.name} at http://{name}:{listener.getsockname()[1]}", file=sys.stderr)
        # asyncio sets this itself only on sockets that it made, and without it answers wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False)
        uvicorn.Server(config).run([listener])


def _app(service: Service, runs: Runs | None) -> FastAPI:
    # FastAPI's own page for the API loads scripts from elsewhere, so the console has one.
    title = f"Tidemill: {service.state.job.name}"
    app = FastAPI(title=title, version=version("tidemill"), docs_url=None, redoc_url=None)
    app.state.service, app.state.runs = service, runs
    app.state.alerts, app.state.jobs = Alerts(service), Jobs(service)
    for router in data.routes, watching.routes, *[control.routes] * bool(runs):
        app.include_router(router)
    app.mount("/console", StaticFiles(directory=CONSOLE))
    for path in PAGES:
        app.get(path, include_in_schema=False)(lambda: FileResponse(CONSOLE / "index.html"))

    @app.exception_handler(TidemillError)
    async def refuse(request: Request, error: TidemillError) -> JSONResponse:
        if isinstance(error, StoreError):
            return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})
        status = 409 if isinstance(error, TakenOver) else 400
        return JSONResponse(
            {"detail": str(error)}, 500 if isinstance(error, DamagedRow) else status
        )

    @app.exception_handler(RequestValidationError)
    async def correct(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = (f"{' '.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    return app
