"""What a job asks of a store, and how one release follows from another. Nothing here writes."""

import hashlib
from collections.abc import Iterable

from msgspec.structs import replace

from tidemill.model.errors import NeedsDump, TidemillError
from tidemill.model.folds import Fold
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.model.schemas import Table
from tidemill.model.times import END_OF_TIME, now_ms, span_text
from tidemill.model.upstreams import Upstream
from tidemill.state import inventory, needs
from tidemill.state.values import EVERY_PART, Release, Shape

REMEDIES = {"`versions`": "raise `epoch`", "`shards`": "put it back"}
SHAPES_KEPT = 10
PERIODS = "the key of the frozen rows of"
KEEP_MAY_FALL_BY = 100
"""More is likely a slip of the unit, as 3m for 3d."""


def first(job: Job) -> Release:
    """Return the release that this job would have in an empty store."""
    shapes = {name: shape(table, job.folds.get(name)) for name, table in job.tables.items()}
    keeps = {name: source.options.keep or END_OF_TIME for name, source in job.events.items()}
    epochs = {name: upstream.epoch for name, upstream in job.upstreams.items() if name}
    release = Release(job.logic, job.epoch, needs.holds(job), _keys(job), shapes=shapes)
    parts = {"fingerprints": job.fingerprints, "inventory": inventory.of(job)}
    return replace(release, keeps=keeps, epochs=epochs, **parts)


def following(stored: Release, ours: Release, generation: int | None = None) -> Release:
    """Return what the stored release becomes when our job takes the store over."""
    check_keys(stored, ours)
    generation = stored.generation if generation is None else generation
    holds = [need for need in ours.holds if need in stored.holds]
    release = replace(stored, holds=holds, keys=stored.keys | ours.keys, shapes=ours.shapes)
    has_archive = stored.has_archive and not _wants_expired(stored, ours)
    release = replace(release, keeps=ours.keeps, has_archive=has_archive)
    release = replace(release, inventory=stored.inventory | ours.inventory)
    if (stored.logic, stored.epochs, stored.generation) == (ours.logic, ours.epochs, generation):
        return release

    earlier = dict(stored.earlier_shapes)
    for name, old in stored.shapes.items():
        if old != ours.shapes.get(name):
            earlier[name] = [old, *(s for s in earlier.get(name, ()) if s != old)][:SHAPES_KEPT]

    def has_members(name: str, group: str) -> bool:
        if not stored.shapes:  # format 1 did not record them
            return stored.logic == ours.logic
        is_same = name in stored.shapes and stored.shapes[name].group == group
        return is_same and name not in stored.unready

    return replace(
        release,
        logic=ours.logic,
        epoch=ours.epoch,
        epochs=ours.epochs,
        generation=generation,
        era=stored.era + 1,
        turn=stored.turn + 1,
        fingerprints=ours.fingerprints,
        stale=changed_parts(stored, ours, is_renewed=generation != stored.generation),
        widening=None,
        earlier_shapes=earlier,
        unready=[n for n, s in ours.shapes.items() if s.group and not has_members(n, s.group)],
    )


def changed_parts(stored: Release, ours: Release, is_renewed: bool = False) -> list[str]:
    """Name the parts of our job whose stored rows may be those of other logic, or another log."""
    has_new_log = any(ours.epochs.get(name, at) != at for name, at in stored.epochs.items())
    is_all = is_renewed or has_new_log or EVERY_PART in stored.stale
    return [
        part
        for part, fingerprint in ours.fingerprints.items()
        if is_all or part in stored.stale or stored.fingerprints.get(part) != fingerprint
    ]


def without_widening(release: Release) -> Release:
    """Return it with any widening ended, and then in a new era, so that the workers start again."""
    return replace(release, widening=None, era=release.era + 1) if release.widening else release


def _wants_expired(stored: Release, ours: Release) -> bool:
    """A longer `keep`, or a new total by period, may have a use for events that have expired."""
    is_longer = any(keep > stored.keeps.get(name, keep) for name, keep in ours.keeps.items())
    periods = {what for what in ours.keys if what.startswith(PERIODS)}
    return is_longer or bool(stored.shapes and periods - stored.keys.keys())


def without_horizons(release: Release) -> Release:
    """Let expired events in again. Their groups lack members until the dump has built them."""
    withdrawn = release.withdrawn | {n: min(at, now_ms()) for n, at in release.horizons.items()}
    groups = [name for name, each in release.shapes.items() if each.group]
    return replace(release, horizons={}, withdrawn=withdrawn, unready=groups)


def has_had_table(release: Release, name: str) -> bool:
    return f"the key of table {name}" in release.keys


def lacking(stored: Release, ours: Release) -> list[str]:
    return needs.lacking(stored.holds, ours.holds)


def check_mirrors(stored: Release, ours: Release) -> None:
    """Raise unless the mirrors hold all that our job reads."""
    check_keys(stored, ours)
    if missing := lacking(stored, ours):
        what = needs.some(missing)
        raise NeedsDump(f"the store does not hold {what}: run `tidemill full` first")
    check_keeps(stored, ours)


def check_keeps(stored: Release, ours: Release) -> None:
    for name, keep in ours.keeps.items():
        if keep * KEEP_MAY_FALL_BY < (before := stored.keeps.get(name, keep)) < END_OF_TIME:
            raise NeedsDump(
                f"the `keep` of {name} falls from {span_text(before)} to {span_text(keep)}, which "
                "deletes nearly all of its events: if so, run `tidemill full --allow-deletes`"
            )


def check_keys(stored: Release, ours: Release) -> None:
    for what, key in ours.keys.items():
        if stored.keys.get(what, key) != key:
            change = f"{what} has changed from {stored.keys[what]} to {key}"
            remedy = REMEDIES.get(what.partition(" ")[0], "give it a new name")
            raise TidemillError(f"{change}: {remedy}, or use a new store")
    if ours.epoch < stored.epoch:
        raise TidemillError(f"the store is at epoch {stored.epoch}: set that in the job file")
    for name, epoch in ours.epochs.items():
        if epoch < stored.epochs.get(name, 0):
            raise TidemillError(f"{name} is at epoch {stored.epochs[name]}: set that in the job")


def is_new_log(stored: Release, upstream: Upstream) -> bool:
    """Say if the store has no position that this upstream's can be compared with."""
    return upstream.epoch != (stored.epochs.get(upstream.name) if upstream.name else stored.epoch)


def shape(table: Table, fold: Fold | None = None) -> Shape:
    fields = {name: kind.name for name, kind in (table.entry or table).types.items()}
    group = hashlib.sha256(fold.tag + fold.place.encode()).digest()[:8] if fold else b""
    if table.group:
        # The types of what it sums decide what its members hold, as much as its definition does.
        read = {name: table.root.types[name].name for name in table.group.reads}
        group = hashlib.sha256(pack([table.group.tag, fields, read])).digest()[:8]
    return Shape("list" if table.entry else table.layout, fields, group.hex())


def _keys(job: Job) -> dict[str, str]:
    keys = {f"`versions` of epoch {job.epoch}": job.position_kind}
    keys |= {f"`versions` of {needs.of_epoch(u)}": u.kind for u in job.upstreams.values() if u.name}
    for name, source in job.inputs.items():
        parts = zip(source.key.fields, source.key.classes, strict=True)
        keys[f"the key of source {name}"] = _listed(f"{f}: {c.__name__}" for f, c in parts)
        options = source.options
        if options.history:  # its versions lie under their times
            keys[f"the `time` of {name}, which keeps `history`,"] = options.time or ""
        if source.is_event and not (options.id or options.pairs or options.pattern):
            # With other fields, an event that came again would count as another.
            content = (f"{f}: {t}" for f, t in options.fields.items() if f != options.arrived)
            keys[f"what tells apart the events of {name}, which has no `id`,"] = _listed(content)
    if job.nodes or job.timed.keys() & job.folds.keys():
        keys["`shards`"] = str(job.shards)
    for name, table in job.tables.items():
        classes = _listed(kind.__name__ for kind in table.key.classes)
        salt = f" with salt {table.salt}" if table.salt else ""
        keys[f"the key of table {name}"] = f"{classes} per {table.root.name}{salt}"
        group = table.group
        if (
            group
            and group.periods
            and group.freezes_with
            and job.events[group.freezes_with].options.keep
        ):
            # No rebuild can make them again under another.
            keys[f"{PERIODS} {name}"] = f"{_listed(table.key.fields)} every {group.periods}"
    return keys


def _listed(names: Iterable[str]) -> str:
    return f"({', '.join(names)})"
