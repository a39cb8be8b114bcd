import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import happybase
import requests

from tidemill import load_job, open_store
from tidemill.model.settings import Conf
from tidemill.operations import status as statuses
from tidemill.runtime import passes, sending
from tidemill.runtime.driver import Driver
from tidemill.runtime.profile import Profile
from tidemill.state.rows import RowCodec
from tidemill.state.state import State

ROOT = Path(__file__).parents[2]
CATALOG = ROOT / "jobs" / "catalog"
CONTROL = "a token of sixteen or more"
TIDEMILL = sys.executable, "-m", "tidemill"


def write(folder, **files):
    """Write each text to the file of its name, with the last _ as a dot."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(data)
    return folder


@contextmanager
def driver(job, location, **tuning):
    job = load_job(job)
    with open_store(location) as store, closing(Profile(job).container("local")) as container:
        yield Driver(State(job, store), container, Conf(worker=tuning))


def full(job, location, folder, as_of=None, allow_deletes=False, **tuning):
    with driver(job, location, **tuning) as each:
        return passes.full(each, _texts(folder), passes.Flags(as_of, allow_deletes))


def _texts(inputs):
    return list(map(str, inputs if isinstance(inputs, list) else [inputs]))


def rebuild(job, location, **tuning):
    with driver(job, location, **tuning) as each:
        return passes.rebuild(each)


def stream(job, location, input, format=None, **tuning):
    with driver(job, location, **tuning) as each:
        return each.stream(_texts(input), format, until_idle=True) + sending.after_stream(each)


def table(job, location, name=None):
    """Return a table, by default the job's only one, by key."""
    job = load_job(job)
    [schema] = [job.table(name)] if name else job.tables.values()
    fields = schema.key.fields
    with open_store(location) as store:
        return {
            row[fields[0]] if len(fields) == 1 else tuple(row[field] for field in fields): row
            for row in RowCodec(schema).export(store)
        }


def wrong(location, expected, job=CATALOG):
    """Return the keys of the catalog's rows that are missing, extra or different."""
    rows = table(job, location)
    return sorted(
        key for key in rows.keys() | expected.keys() if rows.get(key) != expected.get(key)
    )


def run(*arguments, status=0, **options):
    command = [*TIDEMILL, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stderr
    return result


@contextmanager
def running(*arguments, program=TIDEMILL, **options):
    with subprocess.Popen([*program, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def connect(hbase):
    return closing(happybase.Connection("127.0.0.1", table_prefix=hbase.rpartition("/")[2]))


def services(*arguments):
    command = [sys.executable, "-m", "servers", *arguments]
    done = subprocess.run(command, cwd=ROOT / "scripts", check=True, stdout=subprocess.PIPE)
    return done.stdout.decode()


def copying(folder, fields, key="id", source="", top=""):
    """Write a job whose table `out` is a copy of its source `t`."""
    job = f"""
    name: copy
    sources: {{t: {{key: {key}, fields: {fields}, {source}}}}}
    tables: {{out: {{row_per: t, fields: {fields}}}}}
    chains: {{t: {{save: {{use: put, input: t, table: out}}}}}}
    {top}
    """
    return write(folder, job_yaml=job)


def mirroring(folder, fields, keys=None, options=None, top=""):
    """Write a job with a table NAME_copy for each source. `fields` names each one's ints."""
    job = {"name": "copies", "sources": {}, "tables": {}, "chains": {}}
    for name, listed in fields.items():
        typed = dict.fromkeys(listed.split(", "), "int")
        key = (keys or {}).get(name, "id").strip("[]").split(", ")
        job["sources"][name] = {"key": key, "fields": typed} | (options or {}).get(name, {})
        job["tables"][f"{name}_copy"] = {"row_per": name, "fields": typed}
        job["chains"][name] = {"save": {"use": "put", "input": name, "table": f"{name}_copy"}}
    sections = (f"{name}: {json.dumps(value)}\n" for name, value in job.items())
    return write(folder, job_yaml="".join(sections) + top)


def catalog_with(folder, old, new):
    job = (CATALOG / "job.yaml").read_text().replace(old, new)
    return write(folder, job_yaml=job, steps_py=(CATALOG / "steps.py").read_text())


@contextmanager
def serving(answer):
    """`answer` takes the request, and returns a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def append(path, records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def status(job, location):
    job = load_job(job)
    with open_store(location) as store:
        return statuses.read(State(job, store), max_lag_s=60)[0]


@contextmanager
def streaming(job, location, input, *options):
    """Run a stream, and wait until it has reported."""
    command = "stream", job, "--input", input, "--store", location, *options
    with running(*command, start_new_session=True) as process:
        eventually(
            lambda: (
                process.poll() or any(p.lag_s is not None for p in status(job, location).partitions)
            )
        )
        assert process.poll() is None
        yield process


@contextmanager
def served(job, location, *options, token="", control=""):
    """Run `tidemill serve`, and give a function that asks it."""

    def ask(path, status=200, method="GET", **options):
        answer = requests.request(method, ask.url + path, timeout=30, **options)
        assert status in (None, answer.status_code), answer.text
        return answer

    command = (
        "serve",
        job,
        "--store",
        location,
        "--port",
        0,
        *options,
        *["--control"] * bool(control),
    )
    environment = os.environ | {"TIDEMILL_TOKEN": token, "TIDEMILL_CONTROL_TOKEN": control}
    with running(*command, stderr=subprocess.PIPE, env=environment) as process:
        ask.url = next(line for line in process.stderr if line.startswith("serving")).split()[-1]
        ask.pid = process.pid
        yield ask
