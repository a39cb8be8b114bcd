"""PostgreSQL with logical replication. Its `postgres` has no password."""

import os
import shutil
import tempfile
from pathlib import Path

from . import certificates
from .process import HOST, Process

SERVER = Process("postgres", "server", 5433)  # a system's own server may hold 5432
PROCESSES = (SERVER,)
DATA = SERVER.folder / "data"
SETTINGS = {
    "listen_addresses": HOST,
    "port": SERVER.port,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 100,
    "max_wal_senders": 40,
    "fsync": "off",
    "ssl": "on",
}


def start() -> None:
    if not (programs := max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)):
        raise SystemExit("PostgreSQL is missing: apt install postgresql")
    is_root = os.geteuid() == 0  # as which it refuses to run
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] * is_root
    if not DATA.exists():
        DATA.unlink(missing_ok=True)
        DATA.symlink_to(tempfile.mkdtemp(prefix="tidemill-postgres-"))  # in that user's reach
        if is_root:
            shutil.chown(DATA.resolve(), "nobody")
        options = "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C.UTF-8"
        SERVER.prepare([*user, programs / "initdb", *options, "--no-sync", DATA.resolve()])
    for ours, theirs in ("server.pem", "server.crt"), ("server.key", "server.key"):
        shutil.copy(certificates.make() / ours, DATA / theirs)
        shutil.chown(DATA / theirs, DATA.resolve().owner())
    settings = (f"--{name}={value}" for name, value in SETTINGS.items())
    SERVER.start([*user, programs / "postgres", "-D", DATA.resolve(), *settings])


def remove_data() -> None:
    shutil.rmtree(DATA.resolve(), ignore_errors=True)
