"""The routes that run and edit the job. `guard` lets only the control token through to them."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Body, Depends, HTTPException, Request, Response

from tidemill.model.errors import TidemillError, unknown
from tidemill.model.settings import NamedDump, expand
from tidemill.model.spec import Options
from tidemill.model.times import parse_time
from tidemill.operations import editing, thresholds
from tidemill.operations.serve.guard import CONTROL
from tidemill.operations.serve.routes.shared import Served, as_json
from tidemill.operations.serve.runs import Runs
from tidemill.operations.serve.service import Service
from tidemill.runtime.edits import check_based_on
from tidemill.runtime.tasks.preview import MAX_EXAMPLES
from tidemill.state.rows import split_key

routes = APIRouter(prefix=CONTROL, tags=["control"])


async def _runs(request: Request) -> Runs:
    runs: Runs = request.app.state.runs
    return runs


Running = Annotated[Runs, Depends(_runs)]
Text = Annotated[str, Body(embed=True)]
Flag = Annotated[bool, Body(embed=True)]


class Edit(Options):
    based_on: str
    text: str
    dump: str = ""
    """One of the profile's, for its input and its engine."""


@routes.get("")
def listing(runs: Running) -> Response:
    """The streams and dumps that the profile names, and this server's latest runs."""
    kinds = {n: "dump" if isinstance(r, NamedDump) else "stream" for n, r in runs.named.items()}
    return as_json({"named": kinds, "runs": runs.listed()})


@routes.post("/start")
def start(runs: Running, name: Text) -> Response:
    """`tidemill start`: takes the `name` of a stream or a dump in the profile."""
    if name not in runs.named:
        raise HTTPException(404, unknown("stream or dump in the profile", name, runs.named))
    return as_json(runs.start(f"start {name}", ["start"], [name]))


@routes.post("/pause")
def pause(runs: Running) -> Response:
    """`tidemill pause`."""
    return as_json(runs.start("pause", ["pause"]))


@routes.post("/resume")
def resume(runs: Running) -> Response:
    """`tidemill resume`."""
    return as_json(runs.start("resume", ["resume"]))


@routes.post("/stop")
def stop(runs: Running, dump: Flag = False) -> Response:
    """`tidemill stop`: the streams, or with `dump` the dump."""
    command = ["stop", *["--dump"] * dump]
    names = (name for name, run in runs.named.items() if isinstance(run, NamedDump) == dump)
    return as_json(runs.start(" ".join(command), command, ends=[f"start {n}" for n in names]))


@routes.post("/rebuild")
def rebuild(service: Served, runs: Running, dump: Text = "") -> Response:
    """`tidemill rebuild` of the store's version, on the engine of a named `dump`."""
    files, id = service.files()
    command = ["rebuild", f"--based-on={id}", *_engine(runs, dump)]
    return as_json(runs.start("rebuild", command, files=files))


@routes.post("/verify")
def verify(service: Served, runs: Running, repair: Flag = False, dump: Text = "") -> Response:
    """`tidemill verify`: may `repair`, and compare with the input of a named `dump`."""
    command = ["verify", *["--repair"] * repair]
    files, id = service.files()
    options = [f"--based-on={id}", *_input(runs, dump)]
    return as_json(runs.start(" ".join(command), command + options, files=files))


@routes.post("/dead-letters/replay")
def replay(service: Served, runs: Running) -> Response:
    """`tidemill dead-letters --replay`."""
    command = ["dead-letters", "--replay"]
    return as_json(runs.start(" ".join(command), command, files=service.files()[0]))


@routes.post("/dead-letters/drop")
def drop(service: Served, runs: Running, id: Text) -> Response:
    """`tidemill dead-letters --drop`: takes an `id`, or `all`."""
    command = ["dead-letters", f"--drop={id}"]
    return as_json(runs.start(f"dead-letters --drop {id}", command, files=service.files()[0]))


@routes.post("/silence")
def silence(runs: Running, rule: Text, span: Text, key: Text = "") -> Response:
    """`tidemill silence`: takes a `rule`, a `span`, and perhaps a `key` with | between fields."""
    title = " ".join(filter(None, ["silence", rule, key, "--for", span]))
    return as_json(runs.start(title, ["silence", f"--for={span}"], [rule, *_values(key)]))


@routes.post("/thresholds")
def set_threshold(
    service: Served,
    runs: Running,
    rule: Text,
    threshold: Annotated[float | None, Body(embed=True, allow_inf_nan=False)],
    key: Text = "",
    time: Text = "now",
) -> Response:
    """`tidemill thresholds`: one `threshold` of a `rule`, for a `key` or all, from a `time` on."""
    record = thresholds.future_record(
        service.reach(), rule, _values(key), parse_time(time), threshold
    )
    line, title = msgspec.json.encode(record) + b"\n", f"thresholds {rule} {key}".strip()
    return as_json(runs.start(title, ["thresholds"], [rule], service.files()[0], line))


@routes.get("/edit")
def text(service: Served) -> Response:
    """The variables and rules of the store's version, as text."""
    revision = editing.running(_editable(service).reach())
    return as_json({"version": revision.id, "text": editing.Draft(service.state, revision.id).text})


@routes.post("/edit/check")
def check(service: Served, edit: Edit) -> Response:
    """The mistakes in an edit: other `text` for the version that it is `based_on`."""
    return as_json(editing.Draft(service.reach(), edit.based_on, edit.text).mistakes())


@routes.post("/edit/patch")
def patch(service: Served, edit: Edit) -> Response:
    """A patch for the job's repository, with this edit and the published ones before it."""
    draft = _draft(service, edit)
    draft.files()  # so that no patch has a mistake
    since = editing.running(service.state).base or edit.based_on
    return Response(draft.patch(since), media_type="text/x-diff")


@routes.post("/edit/plan")
def plan(service: Served, runs: Running, edit: Edit) -> Response:
    """`tidemill plan` of an edit. The run has its `plan` once it has ended."""
    command = ["plan", "--json", f"--examples={MAX_EXAMPLES}", f"--based-on={edit.based_on}"]
    command += ["--again", *_input(runs, edit.dump)]
    return as_json(runs.start("plan", command, files=_draft(service, edit).files()))


@routes.post("/edit/publish")
def publish(service: Served, runs: Running, edit: Edit) -> Response:
    """`tidemill deploy` of an edit."""
    command = ["deploy", f"--based-on={edit.based_on}", "--again"]  # typing it anew is no slip
    command += _input(runs, edit.dump) + _engine(runs, edit.dump)
    return as_json(runs.start("deploy", command, files=_draft(service, edit).files()))


@routes.post("/rollback")
def rollback(service: Served, runs: Running, based_on: Text, dump: Text = "") -> Response:
    """`tidemill rollback`, if the store still runs the version in `based_on`."""
    check_based_on(_editable(service).reach().release(), based_on or "none")
    command = ["rollback", f"--based-on={based_on}", *_input(runs, dump), *_engine(runs, dump)]
    return as_json(runs.start("rollback", command))


def _editable(service: Service) -> Service:
    if not service.tuning.live:
        raise TidemillError("the profile has `live: false`, so workers run only their own files")
    return service


def _draft(service: Service, edit: Edit) -> editing.Draft:
    check_based_on(_editable(service).reach().release(), edit.based_on or "none")
    return editing.Draft(service.state, edit.based_on, edit.text)


def _dump(runs: Runs, name: str) -> NamedDump:
    known = {name: run for name, run in runs.named.items() if isinstance(run, NamedDump)}
    if name and name not in known:
        raise HTTPException(404, unknown("dump in the profile", name, known))
    return known.get(name) or NamedDump()


def _input(runs: Runs, name: str) -> list[str]:
    dump = _dump(runs, name)
    inputs = [f"--input={expand(each)}" for each in dump.input]
    return inputs + [f"--as-of={each}" for each in dump.as_of]


def _engine(runs: Runs, name: str) -> list[str]:
    return [f"--on={_dump(runs, name).on}"]


def _values(key: str) -> list[str]:
    return [part.decode() for part in split_key(key.encode())] if key else []
