"""The one row that says which job owns a store's state, and how far down its floors are."""

import hashlib
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from tidemill.errors import NeedsDump, StoreError, TakenOver, TidemillError
from tidemill.job.model import Job, Log
from tidemill.protocol.change import VERSION_BYTES
from tidemill.stores import Cells, Store
from tidemill.times import now_ms, span_text

FORMAT = b"1"
ROW = b"job"
HORIZON = b"horizon:"
STAMP_BYTES = 2 + VERSION_BYTES
REMEDIES = {"`versions`": "raise `epoch`", "`shards`": "put it back"}


def prefix(kind: bytes, *names: str) -> bytes:
    """Return the six bytes that begin the keys of one kind of row, however long the names are."""
    return kind + hashlib.sha256("\0".join(names).encode()).digest()[:5]


class Fingerprint(msgspec.Struct, frozen=True):
    logic: str
    epoch: int
    holds: list[str]
    """What the mirrors hold. A job that needs more needs a full dump."""
    keys: dict[str, str]
    """What may never change."""
    generation: int = 0
    """Raised when the mirrors must hold more. It outranks versions, so poorer rows all lose."""


class View(NamedTuple):
    generation: bytes
    """Goes before a version, to make the stamp of a mirror cell."""
    floors: dict[str, bytes]
    """By source, the stamp below which a cell counts as absent."""
    horizons: dict[str, int]
    """By source of events, or `table NAME`, the time before which its rows have expired."""
    trace: bytes
    """What `tidemill trace` asks for, if anything."""
    is_scratch: bool


class State:
    def __init__(self, job: Job, store: Store) -> None:
        self.job = job
        self.store = store
        self.table = f"{job.name}.state"
        self.sets = f"{job.name}.sets"
        self._ours = _fingerprint(job)

    def join(self) -> View:
        """Claim an empty store, or make sure that this very job wrote it."""
        if not (stored := self.stored()):
            self.publish(loaded=True)
        else:
            self.check_mirrors(stored)
            if stored.logic != self._ours.logic:
                raise TakenOver(
                    "the job's logic has changed: run `tidemill rebuild` first, "
                    "or `tidemill publish`"
                )
        return self.view()

    def claim_as_scratch(self) -> None:
        """What is written to such a store is copied to nothing outside it."""
        self.join()
        self.note("scratch", b"1")

    def view(self) -> View:
        """Read the floors. Raises once another version of the job has taken over."""
        cells = self._cells()
        stored = _decode(cells)
        if not stored:
            raise StoreError(f"the state of job {self.job.name} has gone from the store")
        if (stored.logic, stored.epoch) != (self._ours.logic, self._ours.epoch):
            raise TakenOver("another version of the job has taken over the store: restart with it")
        generation, trace = stored.generation.to_bytes(2), cells.get(b"trace", b"")
        return View(generation, self._floors(cells), _horizons(cells), trace, b"scratch" in cells)

    def floors(self) -> dict[str, bytes]:
        return self._floors(self._cells())

    def stored(self) -> Fingerprint | None:
        return _decode(self._cells())

    def check_mirrors(self, stored: Fingerprint) -> None:
        """Raise unless the mirrors hold all that this job reads."""
        self._check_keys(stored)
        if lacking := self.lacking(stored):
            more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
            what = ", ".join(lacking[:3]) + more
            raise NeedsDump(f"the store does not hold {what}: run `tidemill full` first")

    def lacking(self, stored: Fingerprint) -> list[str]:
        return [need for need in self._ours.holds if need not in stored.holds]

    def publish(self, *, loaded: bool, notes: Cells | None = None) -> None:
        """Take the store over. `loaded` says that the mirrors hold all that this job reads."""
        ours = self._ours
        if stored := self.stored():
            self._check_keys(stored)
            holds = [need for need in ours.holds if loaded or need in stored.holds]
            generation = stored.generation + (holds != ours.holds)
            keys = stored.keys | ours.keys
            ours = msgspec.structs.replace(ours, holds=holds, keys=keys, generation=generation)
        else:
            self.forget_positions()
        cells = {b"format": FORMAT, b"job": msgspec.json.encode(ours)}
        self.store.put(self.table, {ROW: cells | (notes or {})})

    def raise_floors(self, stamp: bytes, sources: Iterable[str]) -> None:
        """Each stamp is a cell of its own, so a floor cannot fall."""
        starts = {b"floor:" + source.encode() for source in sources}
        old = [name for name in self._cells() if name[:-STAMP_BYTES] in starts]
        self.store.put(self.table, {ROW: {start + stamp: b"" for start in starts}})
        lower = [name for name in old if name[-STAMP_BYTES:] < stamp]
        self.store.delete(self.table, {ROW: lower})

    def raise_horizons(self, horizons: Mapping[str, int]) -> None:
        """As with floors, each is a cell of its own. It holds the time at which it was raised."""
        names = (HORIZON + name.encode() + at.to_bytes(8) for name, at in horizons.items())
        self.store.put(self.table, {ROW: dict.fromkeys(names, b"%d" % now_ms())})

    def settled_horizons(self, before: int) -> dict[str, int]:
        """Return the horizons as they stood at a time, and forget those that stood earlier."""
        cells = {n: at for n, at in self._cells().items() if n.startswith(HORIZON)}
        settled = _horizons(cells := {name: at for name, at in cells.items() if int(at) < before})
        kept = {HORIZON + name.encode() + at.to_bytes(8) for name, at in settled.items()}
        if lower := cells.keys() - kept:
            self.store.delete(self.table, {ROW: lower})
        return settled

    def reader_id(self) -> str:
        """Name the input positions that belong to this state. A new generation reads afresh."""
        cells = self._cells()
        stored = _decode(cells)
        assert stored
        return f"{cells[b'id'].decode()}-{stored.generation}"

    def forget_positions(self) -> None:
        self.note("id", uuid.uuid4().hex[:12].encode())

    def note(self, name: str, value: bytes) -> None:
        self.store.put(self.table, {ROW: {name.encode(): value}})

    def noted(self, name: str) -> bytes | None:
        return self._cells().get(name.encode())

    def notes(self, starts: tuple[str, ...]) -> dict[str, bytes]:
        cells = {name.decode("latin-1"): value for name, value in self._cells().items()}
        return {name: value for name, value in cells.items() if name.startswith(starts)}

    def _cells(self) -> Cells:
        cells = self.store.get(self.table, [ROW]).get(ROW, {})
        if (found := cells.get(b"format", FORMAT)) != FORMAT:
            raise StoreError(f"the store has format {found.decode()}: upgrade Tidemill to open it")
        return cells

    def _floors(self, cells: Cells) -> dict[str, bytes]:
        floors = dict.fromkeys(self.job.sources, b"")
        for name in sorted(cells):
            if name.startswith(b"floor:"):
                floors[name[6:-STAMP_BYTES].decode()] = name[-STAMP_BYTES:]
        return floors

    def _check_keys(self, stored: Fingerprint) -> None:
        for what, key in self._ours.keys.items():
            if stored.keys.get(what, key) != key:
                change = f"{what} has changed from {stored.keys[what]} to {key}"
                remedy = REMEDIES.get(what.partition(" ")[0], "give it a new name")
                raise TidemillError(f"{change}: {remedy}, or use a new store")
        if self._ours.epoch < stored.epoch:
            raise TidemillError(f"the store is at epoch {stored.epoch}: set that in the job file")


def _horizons(cells: Cells) -> dict[str, int]:
    names = (name.removeprefix(HORIZON) for name in sorted(cells) if name.startswith(HORIZON))
    return {name[:-8].decode(): int.from_bytes(name[-8:]) for name in names}


def _decode(cells: Cells) -> Fingerprint | None:
    return msgspec.json.decode(cells[b"job"], type=Fingerprint) if b"job" in cells else None


def _fingerprint(job: Job) -> Fingerprint:
    def listed(names: Iterable[str]) -> str:
        return f"({', '.join(names)})"

    holds = [f"epoch {job.epoch}"]
    keys = {f"`versions` of epoch {job.epoch}": job.versions}
    for name, source in job.inputs.items():
        holds.append(f"source {name} from {source.upstream}")
        if source.is_event:
            options = source.options
            holds += [f"each event of {name}"] * (name in job.mirrored)
            holds.append(
                f"{name} by {options.time}, with {span_text(options.lateness)} of lateness "
                f"by {options.arrived or options.time}"
            )
        holds += [f"{name}.{field} as {kind.name}" for field, kind in source.types.items()]
        parts = zip(source.key.fields, source.key.classes, strict=True)
        keys[f"the key of source {name}"] = listed(f"{f}: {c.__name__}" for f, c in parts)
    indexes = ((source, fields) for source, fields in job.indexes if source in job.inputs)
    holds += [f"the children of {source} by {listed(fields)}" for source, fields in indexes]
    if logs := [node.name for node in job.nodes.values() if isinstance(node, Log)]:
        holds += logs
        keys["`shards`"] = str(job.shards)
    for name, table in job.tables.items():
        classes = listed(kind.__name__ for kind in table.key.classes)
        salt = f" with salt {table.salt}" if table.salt else ""
        keys[f"the key of table {name}"] = f"{classes} per {table.root.name}{salt}"
    return Fingerprint(job.logic, job.epoch, holds, keys)
