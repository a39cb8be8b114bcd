"""Start, watch and stop server processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tidemill"
STATE = CACHE / "services"


class Process:
    """One daemon of a service, known by its pid file and by the port that it listens on."""

    def __init__(self, service: str, name: str, port: int) -> None:
        self.name = f"{service} {name}"
        self.port = port
        self.folder = STATE / service
        self.log = self.folder / f"{name}.log"
        self._record = self.folder / f"{name}.pid"

    @property
    def pid(self) -> int | None:
        if not self._record.exists():
            return None
        pid, born = self._record.read_text().split(" ", 1)
        # Pids are reused: only the start time shows that this one is still ours.
        return int(pid) if _start_time(int(pid)) == born else None

    def start(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
        """Return once the port is open. Does nothing to a process that already runs."""
        if not self.pid:
            if self._listens():
                raise SystemExit(f"{self.name}: another program holds port {self.port}")
            with self.log.open("ab") as log:
                child = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._record.write_text(f"{child.pid} {_start_time(child.pid)}")
        self.wait_until(self._listens)

    def prepare(self, command: Sequence[str | Path], input: str = "") -> None:
        """Run a step that comes before the first start, such as formatting a disk."""
        done = subprocess.run(command, cwd=self.folder, input=input, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{(done.stdout + done.stderr)[-3000:]}\ncannot set {self.name} up")

    def wait_until(self, ready: Callable[[], bool], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if not self.pid or time.monotonic() > deadline:
                tail = self.log.read_text(errors="replace").splitlines()[-15:]
                raise SystemExit("\n".join([*tail, f"{self.name} did not start; see {self.log}"]))
            time.sleep(0.3)

    def stop(self) -> None:
        if pid := self.pid:
            # The data is thrown away, so there is nothing for a gentle shutdown to save.
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            while self.pid or self._listens():
                time.sleep(0.1)
        self._record.unlink(missing_ok=True)

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


def program(name: str, package: str) -> str:
    if not (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        raise SystemExit(f"{name} is missing: apt install {package}")
    return path


def conda_package(name: str, version: str, folder: str = "") -> Path:
    """Return the prefix in which conda-forge's build is installed."""
    prefix = CACHE / f"{folder or name}-{version}"
    if not list(prefix.glob(f"conda-meta/{name}-{version}-*.json")):
        if not shutil.which("micromamba"):
            raise SystemExit(f"{name} needs micromamba, to install conda-forge's build")
        print(f"Fetching {name} {version} into {prefix}", file=sys.stderr)
        create = "micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"
        subprocess.run([*create, "--prefix", prefix, f"{name}={version}"], check=True)
    return prefix


def bare_path() -> str:
    """Return a PATH on which Python has no packages, as on a real node."""
    folder = CACHE / "bare-{}.{}".format(*sys.version_info)
    venv.create(folder, symlinks=True)
    return f"{folder / 'bin'}:{os.environ['PATH']}"


def _start_time(pid: int) -> str | None:
    listing = subprocess.run(
        ["ps", "-o", "stat=,lstart=", "-p", str(pid)],
        capture_output=True,
        text=True,
        env={**os.environ, "LC_ALL": "C", "TZ": "UTC"},
    )
    state, _, born = listing.stdout.strip().partition(" ")
    return born.strip() if state and not state.startswith("Z") else None
