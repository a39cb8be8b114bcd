"""One life of a job: what upstream, the machines and the operators do, and what must then hold.

A life is a list of steps, each with dice of its own, so that any can be left out to shrink it.
"""

import json
import tempfile
from collections import Counter
from copy import deepcopy
from functools import partial
from pathlib import Path
from random import Random

from tests.simulation import world
from tests.simulation.machine import Machine, Thread
from tests.simulation.site import FOLDER, LEASE_S, Site, install
from tests.simulation.world import DAY, FEATURES, SIZES, YEAR_2100, Shop, Version
from tidemill import TidemillError

PATIENCE = 15
"""Ticks of the clock within which a running stream must have caught up."""
WEIGHTS = {
    **{"changes": 6, "events": 4, "future_event": 0.5, "truncate": 0.2},
    **{"time_passes": 2, "tickets_run_ahead": 0.7},
    **{"pause": 3, "wake": 0.7, "crash": 1, "outage": 0.5},
    **{"full": 2, "refused_full": 1, "mistyped_position": 0.4, "racing_dumps": 0.6},
    **{"rebuild": 0.5, "publish": 2, "restore": 2, "rival_job": 0.2, "second_server": 0.2},
    **{"receivers_down": 1, "receiver_wiped": 0.5, "check": 1},
    **{"deploy": 4, "rollback": 2, "reload": 0.7, "slow_sender": 1.5, "differences": 3},
}
SOUND_REFUSALS = "did not answer", "does not answer", "or the last truncate", "runs on as it was"


class Broken(AssertionError):
    """A promise was not kept."""


def plan(seed):
    """Each life leaves many kinds of step out, so that the rest meet more often."""
    dice = Random(seed)
    weights = [w * (n == "changes" or dice.random() < 0.5) for n, w in WEIGHTS.items()]
    names = dice.choices(list(WEIGHTS), weights, k=dice.randint(4, 10))
    names += ["check", *["churn"] * (dice.random() < 0.05)]
    return [(name, dice.getrandbits(32)) for name in names]


def live(seed, steps):
    """Return what went wrong, if anything, the life's history, and how often things happened."""
    install()
    with tempfile.TemporaryDirectory(dir=FOLDER.name) as folder:
        life = Life(seed, Path(folder))
        try:
            life.begin()
            for name, step_seed in steps:
                life.dice, life.machine.dice = Random(step_seed), Random(step_seed + 1)
                getattr(life, name)()
                life.machine.run()
                life.counts[name] += 1
        except Broken as broken:
            return str(broken), life.history, life.counts
        finally:
            life.machine.close()
    return "", life.history, life.counts


def shrunk(seed, steps):
    at = len(steps) - 1
    while at >= 0:
        if live(seed, shorter := steps[:at] + steps[at + 1 :])[0]:
            steps = shorter
        at -= 1
    return steps


class Life:
    def __init__(self, seed, folder):
        self.dice, self.machine = Random(f"life {seed}"), Machine(seed)
        features = frozenset(name for name in FEATURES if self.dice.random() < 0.4)
        self.shop = Shop(features)
        self.site, self.folder = Site(self.machine, self.shop.inputs, self.dice), folder
        self.version = self.files = self.built = Version(features)
        """What the store runs, what the user's folder holds, and what made all the rows."""
        self.versions, self.rolled_back = {self.version}, set()
        self.workers, self.history, self.counts = {}, [], Counter()
        self.owed = None
        """A dump that was killed. The operator runs it again before anything else."""
        self.archive, self.last_dump_ms, self.snapshots = [], 0, 0

    @property
    def now_ms(self):
        return int(self.machine.now * 1000)

    def say(self, text):
        self.history.append(text)

    def begin(self):
        dice, shop = self.dice, self.shop
        self.say(f"a job with {', '.join(sorted(self.version.features)) or 'no extras'}")
        if self.version.has_events:
            times = (self.now_ms - dice.randint(1, 7 * DAY) for _ in range(dice.randint(0, 4)))
            self.archive = [{"id": -n, "at": at, "page": 1} for n, at in enumerate(times, 1)]
        is_dumped = dice.random() < 0.5
        for table, size in SIZES.items():
            for id in range(1, size + 1):
                shop.write(
                    table, id, shop.made_up(dice, table, id), self.now_ms, "0" * (not is_dumped)
                )
        if is_dumped:
            self.say("a first full")
            self._succeed(self._dump(self.version)())
        self._revive()
        self.machine.tick()

    # Upstream.

    def changes(self, inputs=None):
        count = self.dice.randint(1, 5)
        self.say(f"{count} changes" + f" on input {inputs}" * bool(inputs))
        for _ in range(count):
            self.shop.change(self.dice, self.now_ms, inputs or self.dice.choice(("0", "1", "01")))
            if self.dice.random() < 0.3:
                self.machine.run()

    def events(self):
        for _ in range(self.dice.randint(1, 3) * self.version.has_events):
            id = len(self.shop.events["click"]) + 1
            self.shop.emit("click", click := {"id": id, "at": self.now_ms, "page": id % 2})
            if is_answered := self.dice.random() < 0.4:
                self.shop.emit("reply", click)
            self.say(f"click {id}{', and its reply' * is_answered}")

    def future_event(self):
        if self.version.has_events:
            self.say("a click dated 2100")
            self.shop.emit(
                "click", {"id": len(self.shop.events["click"]) + 1, "at": YEAR_2100, "page": 0}
            )

    def truncate(self):
        self.say("the lines are truncated")
        self.shop.truncate(self.now_ms, self.dice.choice("01"))

    def second_server(self):
        self.shop.write("seller", 1, self.shop.made_up(self.dice, "seller", 1), self.now_ms, "01")
        self.check()
        self.say("a stream of another server's changes, with a lower binlog number")
        source = {"table": "seller", "file": "shop-bin.000002", "pos": 4, "row": 0, "server_id": 2}
        change = {"op": "u", "after": self.shop.made_up(self.dice, "seller", 9)}
        message = change | {"source": source | {"ts_ms": self.now_ms - 60_000}}
        self.shop.inputs["other"] = [("", json.dumps(message).encode())]
        self._refuse(self.site.stream(self.version, "other", until_idle=True), "the stream")
        self.site.forget(self.version)

    # Machines.

    def time_passes(self, seconds=None):
        seconds = seconds or self.dice.choice((90, LEASE_S + 100, 86_400, 5 * 86_400))
        self.machine.run()
        self.say(f"{seconds:,} s pass")
        self.machine.tick(seconds)
        self.site.compact(self.version)

    def tickets_run_ahead(self):
        self.say("a machine whose clock is two minutes fast takes a ticket")
        self.machine.start("a stray", lambda: self.machine.store.ticket("shop.state"), skew_s=120)

    def pause(self):
        input, other = self.dice.sample("01", 2)
        worker = self._spring(input, "pause")
        if worker.is_paused and self.dice.random() < 0.6:
            self.changes(other)
            self.time_passes(LEASE_S + 100)
            self.changes(other)

    def wake(self):
        for input, worker in self.workers.items():
            if worker.is_paused:
                self.say(f"worker {input} wakes")
                worker.is_paused = False
        self.machine.run()

    def crash(self):
        input = self.dice.choice("01")
        # docs/concepts/protocol.md names the gap: a kill just as a worker wakes from a pause.
        if not self.workers[input].is_paused:
            self._spring(input, self.dice.choice(("kill", "cut")))
            if self.dice.random() < 0.5:
                self._revive()

    def outage(self):
        self.check()
        input, is_killed = self.dice.choice("01"), self.dice.random() < 0.5
        self.say(f"worker {input} gets {'SIGKILL' if is_killed else 'SIGTERM'}, and 20 s pass")
        self.workers[input].terminate()
        self.workers[input].is_dead = is_killed
        for seconds in 1, 1, 1, 17:
            self.machine.tick(seconds)
        if not self.site.status(self.version).problems:
            raise Broken(f"status is healthy, though no worker follows input {input}")

    def receivers_down(self):
        if self.version.sent_tables:
            self.say("the receivers go down for a minute")
            self.site.receivers_down_until = self.machine.now + 60
            self.changes()
            self.machine.tick()

    def slow_sender(self):
        """It stalls inside a call, and the other worker sends what has changed since."""
        input, other = self.dice.sample("01", 2)
        if self.version.sent_tables and not (worker := self.workers[input]).is_paused:
            self.say(f"worker {input} is to pause as it sends")
            worker.trap, worker.trapped_tables = ("pause", 0), "simulated://"
            for _ in range(3):
                self.changes(other)
                for _ in range(3):
                    self.machine.tick(4)
            worker.trap, worker.trapped_tables = None, ""
            self.wake()

    def receiver_wiped(self):
        if tables := self.version.sent_tables:
            self.say(f"the receiver of {(table := self.dice.choice(tables))} loses its rows")
            self.site.wipe(table)

    # Operators.

    def full(self):
        self._catch_up_on_dumps()
        if self.dice.random() < 0.6:
            self.files = self._edited()
        start, version = self._dump(self.files), self.files
        if version in self.rolled_back:
            self.say(f"the nightly full, from the files of {version}, which was rolled back")
            self._refuse(start(), "a full from the files of a version that was rolled back")
        else:
            self._run_dump(f"full of {version}", start, version)

    def rebuild(self):
        self._catch_up_on_dumps()
        version = self.version
        self._run_dump("rebuild", lambda: self.site.rebuild(version), version)

    def refused_full(self):
        self._catch_up_on_dumps()
        version = self._edited()._replace(epoch=self.dice.choice((0, 0, 1)))
        source = self.dice.choice(["order", *["click"] * version.has_events])
        self.say(f"a full of {version}, whose _counts.json is wrong for {source}")
        other = deepcopy(self.shop)
        other.rows["order"] = {id: other.made_up(self.dice, "order", id) for id in range(1, 6)}
        other.offset += 1000
        folder, as_of = self._snapshot(other, version)
        (folder / "_counts.json").write_text(json.dumps({source: 99}))
        self._trickle()
        self._refuse(self.site.full(version, folder, as_of, allow_deletes=True), "the full")

    def mistyped_position(self):
        self.shop.write("seller", 1, self.shop.made_up(self.dice, "seller", 1), self.now_ms, "01")
        self.check()
        self.say("a full with --as-of shop-bin.000050:4")
        self._refuse(self._dump(self.version, as_of="shop-bin.000050:4", dry=True)(), "the full")
        if self.dice.random() < 0.5:
            self.say("the same with --allow-gap")
            self._succeed(self._dump(self.version, as_of="shop-bin.000050:4", allow_gap=True)())
            for _ in range(2):
                self.machine.tick()
            self.shop.write(
                "seller", 1, self.shop.made_up(self.dice, "seller", 1), self.now_ms, "01"
            )
            self._within(
                lambda: self.site.status(self.version).problems, "healthy, and dropping all"
            )
            self._run_dump("full --rewind", self._dump(self.version, rewind=True), self.version)
            self._catch_up_on_dumps()

    def racing_dumps(self):
        self._catch_up_on_dumps()
        versions = [
            v if v not in self.rolled_back else self.version
            for v in (self._edited(), self._edited())
        ]
        self.say(f"two dumps at once, of {versions[0]} and {versions[1]}")
        starts = [self._dump(version) for version in versions]
        first = starts[0]()
        first.trap = "pause", self.dice.randint(0, 40)
        if self.dice.random() < 0.7:
            self.machine.run()
        second = starts[1]()
        self._await(second)
        first.trap, first.is_paused = None, False
        ended = zip(versions, map(self._await, (first, second)), strict=True)
        won = {self.site.id_of(version): version for version, error in ended if not error}
        if (running := self.site.status(self.version).versions[0].id) not in won:
            raise Broken(
                f"the store runs neither dump that succeeded: {first.error}; {second.error}"
            )
        for error in filter(None, (first.error, second.error)):
            if "another" not in str(error):
                raise Broken(f"the loser of two dumps does not say so: {error}")
        self._now_runs(won[running], is_built=True)

    def publish(self):
        self._catch_up_on_dumps()
        self.files = self._edited()
        self._publish(self.files)

    def restore(self):
        self._catch_up_on_dumps()
        try:
            id = self.site.earlier(self.version)
        except TidemillError:
            return
        left, version = self.version, self._version_of(id)
        if self._publish(version, restores=True):
            self.rolled_back.add(left)

    def deploy(self):
        self._catch_up_on_dumps()
        self.files = self._edited()
        self._deploy(f"deploy {self.files}", self.files, again=True)

    def rollback(self):
        self._catch_up_on_dumps()
        try:
            id = self.site.earlier(self.version)
        except TidemillError:
            return
        left, version = self.version, self._version_of(id)
        flags = {"again": True, "rolls_back": self.site.id_of(left)}
        if self._deploy(f"roll back to {version}", version, **flags):
            self.rolled_back.add(left)

    def reload(self):
        self._catch_up_on_dumps()
        only = [self.dice.choice(("seller", "order"))]
        folder, as_of = self._snapshot(self.shop, self.version)
        start = partial(self.site.full, self.version, folder, as_of, allow_deletes=True, only=only)
        self._run_dump(f"full --only {only[0]}", start, self.version)

    def differences(self):
        """Some changes come late, and some never. `full --changed` must make up for both."""
        self._catch_up_on_dumps()
        version, shop, pick = self.version, self.shop, self.dice.choice
        only = ["seller", *["order"] * ("shards" not in version.features)]
        only += ["line"] * (version.lines != "none")
        shop.inputs["late"] = []
        for _ in range(self.dice.randint(0, 4)):
            table = pick(only)
            before = shop.rows[table].get(id := self.dice.randint(1, world.SIZES[table]))
            row = pick([None, *[shop.made_up(self.dice, table, id)] * 3])
            if row or before:
                shop.write(table, id, row, self.now_ms, pick(("", "0", "1", ["late"], ["late"])))
                if pick((True, False)):
                    shop.write(table, id, before, self.now_ms, "")
        folder, as_of = self._snapshot(shop, version)
        start = partial(self.site.full, version, folder, as_of, allow_deletes=True, changed=True)
        is_whole = not version.has_events and "shards" not in version.features
        late, delay = shop.inputs.pop("late"), self.dice.randint(0, 200)

        def deliver():
            for _ in range(delay):
                self.machine.suspend()
            shop.inputs["0"] += late

        Thread(deliver).start()
        self._run_dump("full --changed", start if is_whole else partial(start, only=only), version)
        self.counts["fences"] += bool(self.site.release(version).fences)

    def _deploy(self, name, version, **flags):
        """The snapshot is older than the changes that follow, which the workers may have read."""
        self.versions.add(version)
        folder, as_of = self._snapshot(self.shop, version)
        if self.dice.random() < 0.5:
            self.changes()
            self.machine.run()
        try:
            start = partial(self.site.deploy, version, folder, as_of, **flags)
            self._run_dump(name, start, version)
            self._catch_up_on_dumps(again=start)
        except Broken as broken:
            if not any(reason in str(broken) for reason in SOUND_REFUSALS):
                raise
            self.say("which is refused")
            return False
        return True

    def rival_job(self):
        self._catch_up_on_dumps()
        self.say("a full of another job, which has a table of the same name")
        rival = Version(frozenset(), factor=7, name="rival")
        self._refuse(self._dump(rival, dry=True)(), "the full")

    # What must hold.

    def check(self):
        """Put right what the operator knows of. Then `status` must be healthy, and be right."""
        self.wake()
        self._catch_up_on_dumps()
        self._revive()
        if self.built != self.version:
            self._within(self._is_honest, "healthy, with a total that is half made")
            self._run_dump("rebuild", lambda: self.site.rebuild(self.version), self.version)
            self._catch_up_on_dumps()
        if self.version.sent_tables:
            # Until they are up again, and any call that was cut short has had time to land.
            for _ in range(2):
                self.machine.tick(60)
        if self.version.has_events:
            # To where no window or wait is about to end.
            self.machine.tick(1800 + 3600 - self.machine.now % 3600)
        self.say("check")
        self._within(lambda: not self._faults(), self._faults)

    def churn(self):
        """The same changes again and again must not make the state grow."""
        self.say("six rounds of the same changes")
        sizes, seed, dumps = [], self.dice.random(), self.dice.random() < 0.3
        for _ in range(6):
            self.dice = Random(seed)
            for parent in 1, 2, 3:
                order = {"id": 1, "seller_id": parent, "cents": parent, "p": 0}
                self.shop.write("order", 1, order, self.now_ms, "0")
                self.shop.write("line", 1, {"id": 1, "order_id": parent}, self.now_ms, "0")
                self.machine.run()
            self.events()
            if dumps:
                self.say("full")
                self._succeed(self._dump(self.version)())
            self.check()
            self.time_passes(12 * 86_400)
            self.machine.tick()
            cells = self.machine.store.cells(["shop.state", "shop.sets"])
            sizes.append(sum(not key.startswith(b"recent/") for key, _ in cells))  # it keeps 100
        if sizes[2] < sizes[3] < sizes[4] < sizes[5]:
            raise Broken(f"the state keeps growing: {sizes} cells")

    def _faults(self):
        found, lines = self.site.status(self.version), []
        if any("woke from a long pause" in problem for problem in found.problems):
            self.counts["a worker asked for a rebuild"] += 1
            self._succeed(self.site.rebuild(self.version))
            self.last_dump_ms = self.now_ms
        shop = self.shop
        tables = world.expected(self.version, shop.rows, shop.events, self.now_ms, shop.stock_log)
        for name, right in tables.items():
            copies = {name: self.site.export(self.version, name)}
            if name in self.version.sent_tables:
                copies[f"the receiver of {name}"] = self.site.received(name)
            for who, rows in copies.items():
                lines += [f"{who} lacks {row}" for row in right if row not in rows]
                lines += [f"{who} has {row}" for row in rows if row not in right]
        # A dump raises the alerts that are due by its start, and sends none of them.
        due = (row["id"] for row in tables.get("ignored", ()) if row["end_ms"] > self.last_dump_ms)
        lines += [
            f"the alert for click {id} was never sent" for id in due if id not in self.site.sent
        ]
        if found.needs_rebuild:
            lines.append("status asks for a rebuild")
        if lines or found.problems:
            return "; ".join([*lines[:4], f"status says {found.problems or 'healthy'}"])
        return ""

    def _is_honest(self):
        """Before a rebuild, a change to a total alone must leave it right, or be reported."""
        if (
            self.version.total == "none"
            or not self.built
            or self.built.factor != self.version.factor
        ):
            return True
        right = world.expected(self.version, self.shop.rows, {"click": [], "reply": []}, 0)["sales"]
        revenues = [
            {row["seller_id"]: row["revenue"] for row in rows}
            for rows in (right, self.site.export(self.version, "sales"))
        ]
        return revenues[0] == revenues[1] or self.site.status(self.version).problems

    def _within(self, condition, otherwise):
        for _ in range(PATIENCE):
            self.machine.tick()
            if condition():
                return
        raise Broken(otherwise() if callable(otherwise) else otherwise)

    # The means.

    def _version_of(self, id):
        [version] = (each for each in self.versions if self.site.id_of(each) == id)
        return version

    def _edited(self):
        dice, version = self.dice, self.version
        kinds_of_lines = "joined", "none", *["mirrored"] * ("children" in version.features)
        return dice.choice(
            [
                version._replace(factor=3 - version.factor),
                version._replace(region=not version.region),
                version._replace(lines=dice.choice(kinds_of_lines)),
                version._replace(field="title" if version.field == "name" else "name"),
                version._replace(total=dice.choice(("plain", "counted", "none"))),
                *[version._replace(sends=not version.sends)] * ("receivers" in version.features),
            ]
        )

    def _revive(self):
        for input in "01":
            worker = self.workers.get(input)
            if worker and worker.error and "connection was lost" not in str(worker.error):
                raise Broken(f"worker {input} failed: {worker.error!r}") from worker.error
            if not worker or worker.is_dead:
                self.say(f"worker {input} starts")
                self.workers[input] = self.site.stream(self.version, input)
        self.machine.run()

    def _spring(self, input, what):
        worker = self.workers[input]
        worker.trap = what, (writes := self.dice.randint(0, 12))
        self.changes(input)
        if input == "0":
            self.events()
        self.machine.tick()
        if not worker.trap:
            self.say(f"  {what} worker {input}, after {writes} writes")
        worker.trap = None
        if what == "cut":
            self.machine.tick()  # in which it ends
        return worker

    def _trickle(self):
        """Go on changing rows while a command runs."""

        def trickle(dice):
            for _ in range(dice.randint(0, 3)):
                for _ in range(dice.randint(0, 20)):
                    self.machine.suspend()
                self.shop.change(dice, self.now_ms, dice.choice("01"))

        Thread(trickle, [Random(self.dice.random())]).start()

    def _snapshot(self, shop, version):
        self.snapshots += 1
        folder = self.folder / str(self.snapshots)
        return folder, shop.write_snapshot(folder, version)

    def _dump(self, version, as_of=None, dry=False, **flags):
        """Take a snapshot, and return what starts a `full` on it. A `dry` one is to be refused."""
        if not dry and version not in self.rolled_back:
            while self.archive:
                self.shop.emit("click", self.archive.pop(), is_streamed=False)
        folder, position = self._snapshot(self.shop, version)
        self.versions.add(version)

        def start():
            self.last_dump_ms = self.now_ms
            return self.site.full(version, folder, as_of or position, allow_deletes=True, **flags)

        return start

    def _run_dump(self, name, start, version):
        self._trickle()
        self.last_dump_ms, process = self.now_ms, start()
        if self.dice.random() < 0.25:
            process.trap = "kill", self.dice.randint(0, 60)
        error = self._await(process)
        self.say(name + ", which is killed" * (not process.is_done))
        if error:
            raise Broken(f"the {name} failed: {error}")
        if process.is_done:
            self._now_runs(version, is_built=True)
        else:
            self.owed = start, version

    def _catch_up_on_dumps(self, again=None):
        if self.owed:
            (start, version), self.owed = self.owed, None
            self.say("the killed dump is run again")
            self.last_dump_ms = self.now_ms
            if "truncate" in str(self._await(process := start())) and not again:
                self.say("and once more, on a new snapshot")
                process = self._dump(version)()
            self._succeed(process)
            self._now_runs(version, is_built=True)

    def _publish(self, version, restores=False):
        self.versions.add(version)
        self._trickle()
        error = self._await(self.site.publish(version, restores))
        self.say(f"{'restore' if restores else 'publish'} {version}{': refused' * bool(error)}")
        if error and not ("does not hold" in str(error) or "did not answer" in str(error)):
            raise Broken(f"a sound version was refused: {error}")
        if not error:
            self._now_runs(version, is_built=False)
        return not error

    def _now_runs(self, version, is_built):
        if is_built:
            self.built = version
        elif self.built != self.version != version:
            self.built = None  # the rows are of several versions
        self.version = version
        self.rolled_back.discard(version)

    def _await(self, process):
        """Return its error."""
        self.machine.run()
        for _ in range(100):
            if process.is_dead:
                if process.error and not isinstance(process.error, TidemillError):
                    raise Broken(f"{process.name} crashed: {process.error!r}") from process.error
                return process.error
            self.machine.tick(3)
        raise Broken(f"{process.name} never ends")

    def _succeed(self, process):
        if error := self._await(process):
            raise Broken(f"{process.name} failed: {error}") from error

    def _refuse(self, process, what):
        if not self._await(process):
            raise Broken(f"{what} should have been refused, and ended well")
