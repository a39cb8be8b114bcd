"""A job's state table, and the row in it that says which job owns it and where its floors are."""

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import msgspec

from tidemill.model.errors import NeedsDump, StoreError, TakenOver, TidemillError
from tidemill.model.job import Job, Log
from tidemill.model.times import now_ms, span_text
from tidemill.state import layout
from tidemill.state.keys import Cell, KeyPart, Keyspace, after
from tidemill.state.values import Fingerprint, TraceRequest
from tidemill.stores import Cells, Store

REMEDIES = {"`versions`": "raise `epoch`", "`shards`": "put it back"}


T = TypeVar("T")
Garbage = dict[bytes, list[bytes]]
"""By row of the state table, the cells that nobody needs once a change is complete."""


class View(NamedTuple):
    """The row `job`, as one batch or one page of roots sees it."""

    generation: bytes
    """Goes before a version, to make the stamp of a mirror cell."""
    floors: dict[str, bytes]
    """By source, the stamp below which a cell counts as absent."""
    horizons: dict[str, int]
    """By source of events, or `table NAME`, the time before which its rows have expired."""
    trace: TraceRequest | None
    is_scratch: bool


class State:
    """One job in one store. Every layer above reaches the state table through it.

    It keeps nothing in memory, so threads may share it. It guards against two revisions writing
    one store: `join` and `view` raise unless the store's owner is this very job.
    """

    def __init__(self, job: Job, store: Store) -> None:
        self.job = job
        self.store = store
        self.table = layout.STATE_TABLE.format(job.name)
        self.sets = layout.SETS_TABLE.format(job.name)
        self._ours = _fingerprint(job)

    def get(self, keys: Collection[bytes]) -> dict[bytes, Cells]:
        return self.store.get(self.table, keys)

    def row(self, key: bytes) -> Cells:
        return self.get([key]).get(key, {})

    def put(self, rows: Mapping[bytes, Cells]) -> None:
        self.store.put(self.table, rows)

    def delete(self, rows: Mapping[bytes, Collection[bytes]]) -> None:
        self.store.delete(self.table, rows)

    def scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        return self.store.scan(self.table, start, stop, limit)

    def pages(
        self, start: bytes, stop: bytes | None = None, size: int = 1000
    ) -> Iterator[dict[bytes, Cells]]:
        """Scan a range of keys, or with no `stop` those that begin with `start`."""
        return self.store.pages(self.table, start, stop or after(start), size)

    def ticket(self) -> int:
        return self.store.ticket(self.table)

    def save(self, space: Keyspace[T], values: Mapping[bytes, T]) -> None:
        """Store each value in the keyspace's cell of the row with that key."""
        self.put({row: {space.cell.name: space.cell.encode(values[row])} for row in values})

    def load(
        self, space: Keyspace[T], *parts: KeyPart, size: int = 100
    ) -> Iterator[tuple[bytes, T]]:
        """Yield the keys that begin with these parts, in order, each with its value."""
        for page in self.pages(space.join(*parts), size=size):
            for row, cells in page.items():
                yield row, space.cell.decode(cells[space.cell.name])

    def note(self, cell: Cell[T], value: T | None) -> None:
        """Set a cell of the row `job`."""
        self.put({layout.JOB.start: {cell.name: cell.encode(value)}})

    def noted(self, cell: Cell[T]) -> T | None:
        return cell.of(self.notes())

    def notes(self) -> Cells:
        cells = self.row(layout.JOB.start)
        if (found := layout.FORMAT_CELL.of(cells)) not in (None, layout.FORMAT):
            raise StoreError(f"the store has format {found}: upgrade Tidemill to open it")
        return cells

    def stored(self) -> Fingerprint | None:
        return self.noted(layout.OWNER)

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
        """What is written to such a store goes to no sink."""
        self.join()
        self.note(layout.SCRATCH, b"1")

    def view(self) -> View:
        """Read the floors. Raises once another revision has taken over."""
        cells = self.notes()
        if not (stored := layout.OWNER.of(cells)):
            raise StoreError(f"the state of job {self.job.name} has gone from the store")
        if (stored.logic, stored.epoch) != (self._ours.logic, self._ours.epoch):
            raise TakenOver("another version of the job has taken over the store: restart with it")
        limits = layout.STAMP.join(stored.generation), self._floors(cells), _horizons(cells)
        return View(*limits, layout.TRACING.of(cells), layout.SCRATCH.name in cells)

    def floors(self) -> dict[str, bytes]:
        return self._floors(self.notes())

    def check_mirrors(self, stored: Fingerprint) -> None:
        """Raise unless the mirrors hold all that this job reads."""
        self._check_keys(stored)
        if lacking := self.lacking(stored):
            more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
            what = ", ".join(lacking[:3]) + more
            raise NeedsDump(f"the store does not hold {what}: run `tidemill full` first")

    def lacking(self, stored: Fingerprint) -> list[str]:
        return [need for need in self._ours.holds if need not in stored.holds]

    def publish(self, *, loaded: bool, notes: Mapping[Cell[Any], Any] | None = None) -> None:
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
        notes = {layout.FORMAT_CELL: layout.FORMAT, layout.OWNER: ours, **(notes or {})}
        self.put({layout.JOB.start: {cell.name: cell.encode(notes[cell]) for cell in notes}})

    def raise_floors(self, stamp: bytes, sources: Collection[str]) -> None:
        """Each stamp is a cell of its own, so a floor cannot fall."""
        old = (name for name in self.notes() if name.startswith(layout.FLOOR.start))
        lower = [
            n
            for n in old
            if n[layout.FLOOR.source].decode() in sources and n[layout.FLOOR.stamp] < stamp
        ]
        self.put({layout.JOB.start: {layout.FLOOR.join(source, stamp): b"" for source in sources}})
        self.delete({layout.JOB.start: lower})

    def raise_horizons(self, horizons: Mapping[str, int]) -> None:
        """As with floors, each is a cell of its own. It holds the time at which it was raised."""
        names = starmap(layout.HORIZON.join, horizons.items())
        self.put({layout.JOB.start: dict.fromkeys(names, b"%d" % now_ms())})

    def settled_horizons(self, before: int) -> dict[str, int]:
        """Return the horizons as they stood at a time, and forget those that stood earlier."""
        cells = {n: at for n, at in self.notes().items() if n.startswith(layout.HORIZON.start)}
        settled = _horizons(cells := {name: at for name, at in cells.items() if int(at) < before})
        if lower := cells.keys() - set(starmap(layout.HORIZON.join, settled.items())):
            self.delete({layout.JOB.start: lower})
        return settled

    def reader_id(self) -> str:
        """Name the input positions that belong to this state. A new generation reads afresh."""
        stored = layout.OWNER.of(cells := self.notes())
        assert stored
        return f"{layout.STATE_ID.of(cells)}-{stored.generation}"

    def forget_positions(self) -> None:
        self.note(layout.STATE_ID, uuid.uuid4().hex[:12])

    def _floors(self, cells: Cells) -> dict[str, bytes]:
        names = (name for name in sorted(cells) if name.startswith(layout.FLOOR.start))
        floors = {name[layout.FLOOR.source].decode(): name[layout.FLOOR.stamp] for name in names}
        return dict.fromkeys(self.job.sources, b"") | floors

    def _check_keys(self, stored: Fingerprint) -> None:
        for what, key in self._ours.keys.items():
            if stored.keys.get(what, key) != key:
                change = f"{what} has changed from {stored.keys[what]} to {key}"
                remedy = REMEDIES.get(what.partition(" ")[0], "give it a new name")
                raise TidemillError(f"{change}: {remedy}, or use a new store")
        if self._ours.epoch < stored.epoch:
            raise TidemillError(f"the store is at epoch {stored.epoch}: set that in the job file")


def _horizons(cells: Cells) -> dict[str, int]:
    names = (name for name in sorted(cells) if name.startswith(layout.HORIZON.start))
    return {
        name[layout.HORIZON.name].decode(): int.from_bytes(name[layout.HORIZON.time])
        for name in names
    }


def _fingerprint(job: Job) -> Fingerprint:
    def listed(names: Iterable[str]) -> str:
        return f"({', '.join(names)})"

    holds = [f"epoch {job.epoch}"]
    keys = {f"`versions` of epoch {job.epoch}": job.position_kind}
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
