"""A job's state table, and the row in it that holds the release."""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace as with_fields
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tidemill.model.errors import StoreError, TakenOver
from tidemill.model.job import Job
from tidemill.state import fills, format1, layout, owners, releases
from tidemill.state.cells import ShardFloors
from tidemill.state.keys import Cell, KeyPart, Keyspace, after
from tidemill.state.values import Release, TraceRequest
from tidemill.stores import Cells, Store

T = TypeVar("T")
Garbage = dict[bytes, list[bytes]]
"""By row of the state table, the cells that nobody needs once a change is complete."""
TAKEN_OVER = "another version of the job has taken over the store: restart with it"

_decode_release = lru_cache(16)(layout.RELEASE.decode)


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
    release: Release


class State:
    """One job in one store. Every layer above reaches the state table through it.

    Threads may share it. It guards against two revisions writing one store: `join` and `view` raise
    unless the store's release is this very job. A writer's state is `pinned` to the era of its
    first view, so that it also notices a release that came and went while it was paused.
    """

    def __init__(self, job: Job, store: Store, pinned: bool = False) -> None:
        self.job = job
        self.store = store
        self.table = layout.STATE_TABLE.format(job.name)
        self.sets = layout.SETS_TABLE.format(job.name)
        self._is_pinned = pinned
        self._era: int | None = None

    @cached_property
    def ours(self) -> Release:
        """What this job asks of the store."""
        return releases.first(self.job.narrow or self.job)

    @cached_property
    def _identity(self) -> tuple[str, int, dict[str, int]]:
        return self.job.logic, self.job.epoch, self.ours.epochs

    def get(self, keys: Collection[bytes]) -> dict[bytes, Cells]:
        return self.store.get(self.table, keys)

    def row(self, key: bytes) -> Cells:
        return self.get([key]).get(key, {})

    def put(self, rows: Mapping[bytes, Cells]) -> None:
        self.store.put(self.table, rows)

    def delete(self, rows: Mapping[bytes, Collection[bytes]]) -> None:
        self.store.delete(self.table, rows)

    def prune(self, rows: Garbage) -> None:
        self.store.prune(self.table, rows)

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
        return self.row(layout.JOB.start)

    def stored(self) -> Release | None:
        return self._release(self.notes())

    def release(self) -> Release:
        """Return the stored release or, in an empty store, this job's first."""
        return self.stored() or self.ours

    def update(self, change: Callable[[Release], Release]) -> Release:
        """Change the release in one write. In an empty store, `change` gets this job's first one.

        It is called again if another got in between, or if a reply was lost and the write went
        through. It may raise, and then nothing has changed.
        """
        row, cell = layout.JOB.start, layout.RELEASE
        while True:
            cells = self.notes()
            new = change(old := self._release(cells) or self.ours)
            if layout.FORMAT_CELL.of(cells) != layout.FORMAT:
                # First, so that no code that reads only format 1 runs beside a release.
                self.note(layout.FORMAT_CELL, layout.FORMAT)
            if layout.STATE_ID.name not in cells:
                self.store.swap(self.table, row, layout.STATE_ID.name, None, _new_id().encode())
            if new == old and cell.name in cells:
                return new
            if self.store.swap(self.table, row, cell.name, cells.get(cell.name), cell.encode(new)):
                return new

    def check(self, stored: Release) -> None:
        """Raise unless this very job may write the store."""
        releases.check_mirrors(stored, self.ours)
        if stored.logic != self.ours.logic and any(each.edits for each in stored.revisions[:1]):
            raise TakenOver(
                "the store's version has other logic, and edits from the console: apply the patch "
                "that `tidemill edits JOB` prints, and `tidemill deploy` any change of your own"
            )
        if stored.logic != self.ours.logic:
            raise TakenOver(
                "the job's logic has changed: run `tidemill rebuild` first, or `tidemill deploy`"
            )

    def join(self) -> View:
        """Claim an empty store, or make sure that this very job wrote it. Upgrades format 1."""

        def joined(stored: Release) -> Release:
            self.check(stored)
            owners.take(self.job, self.store, self.stored())
            known = {
                "shapes": self.ours.shapes,
                "inventory": stored.inventory | self.ours.inventory,
            }
            return fills.owed_unless_in(replace(stored, **known), self.job)

        self.update(joined)
        return self.view()

    def leave(self) -> None:
        """As a writer ends. Receivers that its job lacks have not heard of its rows."""
        if fills.owed_unless_in(release := self.release(), self.job) != release:
            self.update(lambda stored: fills.owed_unless_in(stored, self.job))

    def claim_as_scratch(self) -> None:
        """What is written to such a store goes to no sink."""
        self.join()
        self.note(layout.SCRATCH, b"1")

    def view(self, cells: Cells | None = None) -> View:
        """Read the row `job`, unless it is given. Raises once another revision has taken over."""
        cells = self.notes() if cells is None else cells
        if not (release := self._release(cells)):
            raise StoreError(f"the state of job {self.job.name} has gone from the store")
        if (release.logic, release.epoch, release.epochs) != self._identity:
            raise TakenOver(TAKEN_OVER)
        if self._is_pinned and self._era is None:
            self._era = release.era
        if self._era not in (None, release.era):
            raise TakenOver(TAKEN_OVER)
        limits = (
            layout.STAMP.join(release.generation),
            self._by_source(self._stamps(cells)),
            release.horizons,
        )
        return View(*limits, layout.TRACING.of(cells), layout.SCRATCH.name in cells, release)

    def pin(self, era: int) -> None:
        """Hold it to an era from before its first view: that in which its worker began."""
        self._era = era

    def get_with_view(self, keys: Collection[bytes]) -> tuple[dict[bytes, Cells], View]:
        """Read some rows and the row `job` in one call."""
        rows = self.get([*keys, layout.JOB.start])
        return rows, self.view(rows.pop(layout.JOB.start, {}))

    def floors(self, raised: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
        """Return each source's floor: as it is, or as it would be with some higher stamps."""
        stamps = self.stamps()
        for name, stamp in (raised or {}).items():
            stamps[name] = max(stamp, stamps.get(name, b""))
        return self._by_source(stamps)

    def stamps(self) -> dict[str, bytes]:
        """Return the floors that are set, by the names of `Job.floors`."""
        return self._stamps(self.notes())

    def truncate(self, source: str, stamp: bytes) -> None:
        """Raise a floor. Each stamp is a cell of its own, so that it cannot fall."""
        ours = layout.FLOOR.join(source, stamp)
        names = (name for name in self.notes() if name.startswith(layout.FLOOR.start))
        lower = [n for n in names if n[layout.FLOOR.source].decode() == source and n < ours]
        self.put({layout.JOB.start: {ours: b""}})
        self.delete({layout.JOB.start: lower})

    def reader_id(self) -> str:
        """Name the input positions that belong to this state. A new generation reads afresh."""
        release = self._release(cells := self.notes())
        assert release
        return f"{layout.STATE_ID.of(cells)}-{release.generation}"

    def forget_positions(self) -> None:
        self.note(layout.STATE_ID, _new_id())

    def _by_source(self, stamps: Mapping[str, bytes]) -> dict[str, bytes]:
        floors = {name: stamps.get(name, b"") for name in self.job.sources}
        for source in (each for each in self.job.captured.values() if each.is_sharded):
            parts = []
            for upstream in map(self.job.upstreams.__getitem__, source.upstreams):
                lowest = with_fields(upstream, epoch=0).version(source, (0, 0, 0), 0)
                parts.append(
                    stamps.get(upstream.floor_name(source)) or layout.STAMP.join(0, lowest)
                )
            floors[source.name] = ShardFloors(b"".join(parts))
        return floors

    def _stamps(self, cells: Cells) -> dict[str, bytes]:
        stamps = dict(release.floors) if (release := self._release(cells)) else {}
        for cell in cells:
            if cell.startswith(layout.FLOOR.start):
                name = cell[layout.FLOOR.source].decode()
                stamps[name] = max(stamps.get(name, b""), cell[layout.FLOOR.stamp])
        return stamps

    def _release(self, cells: Cells) -> Release | None:
        if (found := layout.FORMAT_CELL.of(cells)) not in (None, *layout.OPENS):
            raise StoreError(f"the store has format {found}: upgrade Tidemill to open it")
        if data := cells.get(layout.RELEASE.name):
            return _decode_release(data)
        return format1.release(cells, self.job)


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
