"""What a dump, or a stream that was told to end, waits for: that each receiver has its table."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest

from tidemill.core import filling
from tidemill.core.context import Context
from tidemill.core.delivery import PAGE_ROWS, Delivery
from tidemill.core.meter import labelled
from tidemill.model.errors import ReceiverError, Stopped, StoreError
from tidemill.model.job import Route
from tidemill.model.times import now_ms
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.stream.background import BackgroundJob
from tidemill.runtime.tasks.sending import SendOutbox, SendRange, SweepReceiver
from tidemill.runtime.tasks.task import Task
from tidemill.state.heartbeat import peers
from tidemill.state.layout import SENDING
from tidemill.state.letters import DeadLetters
from tidemill.state.outbox import oldest_ms
from tidemill.state.values import Fill, Sending, SendLetter

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5

log = logging.getLogger("tidemill")


def settle(driver: Driver) -> Counter[str]:
    """Wait for as long as a receiver is down. Raise, after the others, if one needs someone."""
    if not driver.state.job.routes or driver.state.view().is_scratch:
        return Counter()
    with ExitStack() as stack:
        context = Context(driver.state.job, driver.state.store, driver.tuning)
        routes = driver.state.job.routes.values()
        each = [stack.enter_context(closing(Delivery(context, route))) for route in routes]
        settling = _Settling(driver, each)
        stack.callback(settling.leave)
        stack.enter_context(closing(BackgroundJob(settling.beat, lambda: None, lambda error: None)))
        return settling.run()


def after_stream(driver: Driver) -> Counter[str]:
    """Its workers have sent what they could, so little is left for a cluster to do."""
    with driver.locally() as local:
        return Counter() if driver.stop.is_set() else settle(local)


class _Settling:
    """Runs rounds of tasks on the container, until no receiver is owed a fill or has a backlog."""

    def __init__(self, driver: Driver, deliveries: list[Delivery]) -> None:
        self._driver, self._state = driver, driver.state
        self._waiting = {each.route.receiver: each for each in deliveries}
        self._errors: dict[str, str] = {}
        self._refusals: list[str] = []
        self._began = now_ms()

    def run(self) -> Counter[str]:
        counts, pause_s = Counter[str](), FIRST_PAUSE_S
        self._say(now_ms())
        while True:
            plans = {n: plan for n in list(self._waiting) if (plan := self._plan(n))}
            # In turns, so that a slow receiver's tasks do not all come first.
            turns = zip_longest(*(tasks for _, tasks in plans.values()))
            done = self._driver.run_once("send", [task for turn in turns for task in turn if task])
            counts += done
            has_moved = [self._conclude(name, fill, done) for name, (fill, _) in plans.items()]
            if not self._waiting:
                break
            if not any(has_moved):
                self._driver.stop.wait(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            if self._driver.stop.is_set():
                raise Stopped(
                    f"stopped before {', '.join(self._waiting)} had every row: the tables are "
                    "whole, and a stream or the same command sends the rest"
                )
        if problems := [*self._refusals, *self._rejections()]:
            raise ReceiverError("\n".join(problems))
        return counts

    def beat(self, end: int | None) -> Iterator[float]:
        with suppress(StoreError):
            self._say(now_ms())
        yield 1

    def leave(self) -> None:
        with suppress(StoreError):
            self._state.store.probe()
            self._say(0)

    def _say(self, seen: int) -> None:
        routes, waiting = self._state.job.routes.items(), dict(self._waiting)
        said = {
            SENDING.join(route.id): Sending(
                seen if name in waiting else 0, self._errors.get(name, "")
            )
            for name, route in routes
        }
        self._state.save(SENDING, said)

    def _plan(self, name: str) -> tuple[Fill, list[Task]] | None:
        """Return the tasks that a receiver needs now. Stop waiting for one that needs nothing."""
        delivery, tasks = self._waiting[name], list[Task]()
        try:
            if (fill := filling.prepare(delivery)).is_owed:
                filling.check_writers(self._state, delivery.route)
        except ReceiverError as error:
            # Workers that have gone on to another version will never come to know this receiver.
            self._fail(name, str(error), error.is_lasting or self._is_abandoned(delivery.route))
            return None
        if fill.is_owed:
            tasks += [] if fill.is_whole else [SweepReceiver(name)]
            tasks += (SendRange(name, *e) for e in self._driver.table_ranges(delivery.route.table))
        elif not (backlog := self._backlog(delivery)):
            del self._waiting[name]
        elif not self._has_worker(delivery.route):
            shards = min(self._driver.tuning.cores, backlog)
            tasks += (SendOutbox(name, shard, shards) for shard in range(shards))
        return (fill, tasks) if tasks else None

    def _conclude(self, name: str, fill: Fill, done: Counter[str]) -> bool:
        """Say if a receiver's tasks all went well."""
        for kind in "refused", "failed":
            for error in labelled(done, f"{kind} {name}"):
                self._fail(name, error, is_lasting=kind == "refused")
                return False
        self._errors.pop(name, None)
        if fill.is_owed:
            filling.end(self._state, self._waiting[name].route, fill)
        return True

    def _fail(self, name: str, error: str, is_lasting: bool) -> None:
        if is_lasting:
            self._refusals.append(error)
            del self._waiting[name]
        elif error != self._errors.get(name):
            log.warning("%s; retrying", error)
        self._errors[name] = error

    def _backlog(self, delivery: Delivery) -> int:
        """Count its pages, up to a point. Beside a live stream, only what is older than we are."""
        until, pages = self._began if self._has_worker(delivery.route) else None, 0
        for page in delivery.outbox.pages(PAGE_ROWS):
            pages += not until or any(oldest_ms(cells) <= until for cells in page.values())
            if pages == self._driver.tuning.cores:
                break
        return pages

    def _is_abandoned(self, route: Route) -> bool:
        is_unknown = bool(peers(self._state)) and not self._has_worker(route)
        return is_unknown and revisions.is_superseded(self._state)

    def _has_worker(self, route: Route) -> bool:
        return any(route.id in worker.routes for worker in peers(self._state).values())

    def _rejections(self) -> Iterator[str]:
        for name, route in self._state.job.routes.items():
            letters = list(DeadLetters(self._state).rejected(route.id))
            if len(letters) > self._driver.tuning.error_budget:
                yield rejection(name, letters)


def rejection(receiver: str, letters: list[SendLetter]) -> str:
    return (
        f"the receiver {receiver} has rejected more rows than the error budget allows: "
        f"{len(letters):,}, as {letters[0].place}: {letters[0].error}. See `tidemill dead-letters`"
    )
