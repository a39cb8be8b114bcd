"""Remove what a job no longer has (`purge`), or all of it (`drop`)."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from tidemill.model.change import CONDITION, GUESSED, PARTIAL, SHARD
from tidemill.model.errors import TakenOver, TidemillError
from tidemill.model.records import pack
from tidemill.model.schemas import SourceSchema
from tidemill.state import dumps, inventory, layout
from tidemill.state.cells import fields_of
from tidemill.state.heartbeat import heartbeats
from tidemill.state.letters import DeadLetters
from tidemill.state.mirror import Mirror
from tidemill.state.state import State
from tidemill.state.values import Release
from tidemill.stores import Cells

DROP = "drop"


def settled(state: State) -> Release:
    """Return the release, if it is this job's and no dump is under way."""
    state.check(release := state.release())
    if release.unfinished or release.widening or any(n.is_running for n in dumps.notes(state)):
        raise TidemillError(
            "a dump is unfinished: let it end, run it again, or `status --forget` it"
        )
    return release


def check_unchanged(state: State, release: Release) -> None:
    """Call it after reading what is to be removed, and before removing it."""
    now = state.release()
    has_dump = any(note.is_running for note in dumps.notes(state))
    if has_dump or (now.era, now.turn) != (release.era, release.turn):
        raise TakenOver("a dump or another version has come, which may need what was to go")


def purge(state: State, chosen: Collection[str]) -> Counter[str]:
    """`chosen` names some of `inventory.retired`."""
    release, counts = settled(state), Counter[str]()
    retired = inventory.retired(release, state.ours)
    tables, fields = (inventory.named(chosen, kind) for kind in (inventory.TABLE, inventory.FIELD))
    for name in tables:
        for page in state.store.pages(name):
            check_unchanged(state, release)
            state.store.replace(name, {row: {} for row in page}, state.ticket())
            counts["purged"] += len(page)
        state.store.compact(name, state.ticket())
    for start in (start for what in chosen for start in retired[what]):
        for page in state.pages(start):
            check_unchanged(state, release)
            state.delete(page)
            counts["purged"] += len(page)
    for source in state.job.inputs.values():
        dropped = {f.partition(".")[2] for f in fields if f.partition(".")[0] == source.name}
        for start in prefixes_of(state, source) if dropped else ():
            for page in state.pages(start):
                check_unchanged(state, release)
                state.put(narrower := without_fields(page, source, dropped))
                counts["purged"] += len(narrower)
    routes = {what.rpartition(" ")[2] for what in inventory.named(chosen, inventory.RECEIVER)}
    letters = DeadLetters(state)
    letters.remove([each.id for each in letters if getattr(each, "route", None) in routes])
    state.update(lambda stored: _without(stored, release, chosen, tables, routes))
    _disown(state, tables)
    return counts


def prefixes_of(state: State, source: SourceSchema) -> list[bytes]:
    """Those of its mirror and of its indexes."""
    mirror = Mirror(state)
    return [mirror.prefixes[source.name], *(i.prefix for i in mirror.indexes[source.name].values())]


def without_fields(
    rows: Mapping[bytes, Cells], source: SourceSchema, dropped: Collection[str] | None = None
) -> dict[bytes, Cells]:
    """Return the cells that have such a field, without it. By default, that is any undeclared."""
    declared, found = {*source.types, SHARD, CONDITION, GUESSED}, dict[bytes, Cells]()
    for row, name, value in ((r, *cell) for r, cells in rows.items() for cell in cells.items()):
        fields = fields_of(value) if value else {}
        if gone := {f for f in fields.keys() - declared if dropped is None or f in dropped}:
            marks = value[: len(value) - len(value.lstrip(PARTIAL))]
            kept = {field: each for field, each in fields.items() if field not in gone}
            found.setdefault(row, {})[name] = marks + pack(kept)
    return found


def tables_to_drop(state: State) -> list[str]:
    """The state comes last, so that a drop which is cut short can be run again."""
    names = inventory.named(inventory.ever(state.release()), inventory.TABLE)
    rows = state.store.get(layout.OWNERS_TABLE, list(map(layout.OWNER.join, names)))
    others = {k.decode() for k, c in rows.items() if layout.OWNER.cell.of(c) != state.job.name}
    return [*sorted(set(names) - others), state.sets, state.table]


def left_by_drop(state: State) -> Iterator[str]:
    known = inventory.ever(state.release())
    for name, value in state.notes().items():
        if name.startswith(layout.SLOT.name):
            slot = value.decode()
            yield (
                "PostgreSQL's publication (`\\dRp` in psql lists it), or its slot, which holds WAL "
                "until you run "
                f"SELECT pg_drop_replication_slot('{slot}')"
            )
    yield from (f"the queue {name}" for name in inventory.named(known, inventory.QUEUE))
    if inventory.named(known, inventory.RECEIVER) or state.release().replicated:
        yield "what receivers and Redis hold"


def check_idle(state: State) -> None:
    for each in (each for each in heartbeats(state) if each.is_beating):
        raise TidemillError(f"{each.id} is alive, as pid {each.pid} on {each.host}: stop it first")


def drop(state: State) -> None:
    check_idle(state)
    *outputs, sets, own = tables_to_drop(state)
    # From here on no job can run on it, and `status` asks for the drop to be finished.
    state.update(lambda r: replace(r, logic=DROP, holds=[], unfinished=DROP, turn=r.turn + 1))
    for name in outputs:
        state.store.drop(name)
    _disown(state, outputs)
    state.store.drop(sets, holds_sets=True)
    state.store.drop(own)


def _without(
    stored: Release,
    before: Release,
    chosen: Collection[str],
    tables: Collection[str],
    routes: Collection[str],
) -> Release:
    if stored.era != before.era:
        raise TakenOver("another version of the job has come meanwhile: run `tidemill rebuild`")
    return replace(
        stored,
        inventory={what: each for what, each in stored.inventory.items() if what not in chosen},
        keys={
            what: key
            for what, key in stored.keys.items()
            if what.rpartition(" ")[2] not in tables or what.startswith("the key of source")
        },
        earlier_shapes={n: each for n, each in stored.earlier_shapes.items() if n not in tables},
        fills={id: fill for id, fill in stored.fills.items() if id not in routes},
    )


def _disown(state: State, tables: Collection[str]) -> None:
    rows = state.store.get(layout.OWNERS_TABLE, list(map(layout.OWNER.join, tables)))
    ours = {k: c for k, c in rows.items() if layout.OWNER.cell.of(c) == state.job.name}
    state.store.delete(layout.OWNERS_TABLE, ours)
