"""The store behind the routes. A thread keeps its status fresh, and notices when it is away."""

import logging
import threading
import time
from collections import deque
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import msgspec

from tidemill import web
from tidemill.jobfile.load import load_job, outline
from tidemill.model.errors import StoreError, TakenOver, TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning, expand, without_secrets
from tidemill.model.times import now_ms
from tidemill.operations import metrics, status
from tidemill.runtime import revisions
from tidemill.runtime.work import Files, files_of, unpacked
from tidemill.state.state import State
from tidemill.state.values import Heartbeat
from tidemill.stores import open_store

SAMPLE_S = 1
HISTORY_S = 900
PUSH_S = 10
POINTS_PER_PUSH = 20
"""OpenTSDB takes no larger request unless it is told to."""
IMPATIENT = {"timeout_s": "2", "retry_s": "0.3"}

log = logging.getLogger("tidemill")


class Sample(msgspec.Struct, frozen=True):
    time: int
    lag_s: float | None
    records: float
    rows: float


class Service:
    def __init__(self, job: Job, location: str, max_lag_s: float, tuning: Tuning) -> None:
        if location.startswith("hbase://"):
            base, _, options = location.partition("?")
            location = f"{base}?{urlencode(IMPATIENT | dict(parse_qsl(options)))}"
        self.state, self.max_lag_s = State(job, open_store(location)), max_lag_s
        self.place, self._first = job.place or job.path, (job.path, files_of(job))
        """Its own files as it found them, since they may be edited before their code is needed."""
        self.tuning, self._revision = tuning, revisions.id_of(job) if tuning.live else ""
        self.latest: tuple[status.Status, list[Heartbeat]] = status.Status(job.name, now_ms()), []
        self.history: deque[Sample] = deque(maxlen=HISTORY_S // SAMPLE_S)
        self.trouble = self._refusal = ""
        self._loading, self._loaded = threading.Lock(), dict[Path, State]()
        self._stop, self._threads = threading.Event(), list[threading.Thread]()

    def start(self, push: str | None) -> None:
        self._sample()
        self._threads.append(threading.Thread(target=self._keep_sampling, daemon=True))
        if push:
            self._threads.append(
                threading.Thread(target=self._keep_pushing, args=[push], daemon=True)
            )
        for thread in self._threads:
            thread.start()

    def reach(self) -> State:
        """While the store is away, fail at once: requests that waited would fill every thread."""
        if self.trouble:
            raise StoreError(self.trouble)
        return self.state

    def runnable(self) -> State:
        """Return the state with the job's code, which only a request that needs it gets to run."""
        state = self.reach()
        if self._refusal:
            raise TidemillError(self._refusal)
        with self._loading:
            if (path := state.job.path) not in self._loaded:
                files = unpacked(self._first[1]) if path == self._first[0] else path
                job = load_job(files) if state.job.is_outline else state.job
                self._loaded = {path: State(job, state.store)}
            return self._loaded[path]

    def files(self) -> tuple[Files, str]:
        """Return the store's version and its id, or none if commands must use the job's folder."""
        state = self.reach()
        if self.tuning.live and (known := revisions.history(state)):
            return revisions.files(state, known[0].id), known[0].id
        if self.has_other_files():
            raise TakenOver(
                "the profile has `live: false`, and the job's files are not the store's"
            )
        return (), ""

    def has_other_files(self) -> bool:
        """Say if the job's folder, as it is now, differs from the version that wrote the rows."""
        if not (known := revisions.history(self.reach())):
            return False
        try:
            # Python that builds a job would have to be run again, so go by how it was.
            job = outline(unpacked(self._first[1]) if self.place.suffix == ".py" else self.place)
            return revisions.id_of(job) != known[0].id
        except TidemillError:
            return True

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self.state.store.close()

    def _sample(self) -> None:
        problems = []
        try:
            try:
                self.state, self._revision = revisions.outlined(self.state, self._revision)
                self._refusal = ""
            except StoreError:
                raise
            except TidemillError as error:
                self._refusal = f"this server cannot load the store's version of the job: {error}"
                problems.append(self._refusal)
            found, heartbeats = status.read(self.state, self.max_lag_s)
        except StoreError as error:
            if not self.trouble:
                log.warning("%s", error)
            self.trouble = str(error)
            return
        found.problems += problems
        self.latest, self.trouble = (found, heartbeats), ""
        records = sum(source.rate for source in found.sources.values())
        self.history.append(Sample(found.time, found.lag_s, records, found.rows_rate))

    def _keep_sampling(self) -> None:
        pause: float = SAMPLE_S
        while not self._stop.wait(pause):
            started = time.monotonic()
            try:
                self._sample()
            except Exception:
                log.exception("the status could not be read")
                self.trouble = "the status could not be read: see the server's log"
            pause = SAMPLE_S if self.trouble else max(SAMPLE_S, 5 * (time.monotonic() - started))

    def _keep_pushing(self, url: str) -> None:
        pause, headers = 0, {"Content-Type": "application/json"}
        while not self._stop.wait(pause):
            pause, (found, heartbeats) = PUSH_S, self.latest
            points = (
                []
                if self.trouble
                else metrics.points(metrics.metrics(found, heartbeats), found.time)
            )
            try:
                for at in range(0, len(points), POINTS_PER_PUSH):
                    body = msgspec.json.encode(points[at : at + POINTS_PER_PUSH])
                    web.request(expand(url).rstrip("/") + "/api/put", headers, body, PUSH_S)
            except (OSError, ValueError, TidemillError) as error:
                log.warning("the metrics were not pushed: %s", without_secrets(error, url))
