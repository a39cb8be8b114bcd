"""The reasons for which a snapshot is refused. docs/concepts/input.md lists them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from tidemill.core.restarts import log_mark
from tidemill.model.change import Position, split_version
from tidemill.model.errors import Implausible, TidemillError
from tidemill.model.times import is_future, now_ms
from tidemill.model.upstreams import Upstream
from tidemill.state import releases
from tidemill.state.heartbeat import DUMP, OWN_INPUT, heartbeats
from tidemill.state.layout import MYSQL_SERVER, SLOT, STAMP
from tidemill.state.state import State
from tidemill.state.values import LOST_MS

MAX_SWEPT_SHARE = 0.1
MAX_FILES_AHEAD = 2
MAX_BYTES_AHEAD = 8 << 30


def check_floor(
    state: State, upstream: Upstream, position: Position, only: Collection[str] = ()
) -> None:
    if releases.is_new_log(release := state.release(), upstream):
        return
    stamps, sources = state.stamps(), state.job.captured_by(upstream.name)
    for source in (source for source in sources if not only or source.name in only):
        if not (floor := stamps.get(upstream.floor_name(source))):
            continue
        epoch, reached, _ = split_version(floor[STAMP.version])
        if source.name in release.fences:
            reached = max(reached, release.snapshot_of(source, upstream).position)
        if (upstream.epoch, position) < (epoch, reached):
            ours, theirs = map(upstream.describe, (position, reached))
            raise TidemillError(
                f"this snapshot ({ours}) is older than the last one, or the last truncate "
                f"({theirs}): take a newer one, raise `epoch` if the log has started again, or add "
                "--rewind if that position was wrong"
            )


def check_gap(state: State, upstream: Upstream, position: Position) -> None:
    """A stream drops every change before the snapshot, so a position too far on would lose them."""
    kind, release = upstream.kind, state.stored()
    if kind == "time":
        ahead_of = "the clock" if is_future(position[0]) else ""
    elif release and not releases.is_new_log(release, upstream) and _is_followed(state, upstream):
        reached = max(log_mark(state, upstream).position, release.snapshot(upstream.name).position)
        files, offset = position[0] - reached[0], position[1] - reached[1]
        is_far = (reached[0] and files > MAX_FILES_AHEAD) or (
            not files and offset > MAX_BYTES_AHEAD
        )
        where = f"the live stream ({upstream.describe(reached)})"
        ahead_of = where if any(reached) and is_far else ""
    else:
        return
    if ahead_of:
        raise TidemillError(
            f"this snapshot ({upstream.describe(position)}) is far ahead of {ahead_of}, and "
            "every change before it would be dropped: check its position. If it is right, add "
            "--allow-gap"
        )


def check_rereading(state: State, upstream: Upstream) -> None:
    """A database may have dropped the log that its stream has read."""
    if state.noted(SLOT.numbered(upstream.epoch, upstream.name)) or state.noted(
        MYSQL_SERVER.numbered(upstream.epoch, upstream.name)
    ):
        raise TidemillError(
            "the stream has passed this snapshot without keeping what is new, and a database's log "
            "cannot be read again: give that database as --input"
        )


def check_counts(
    sources: Iterable[str], counts: Counter[str], manifest: Mapping[str, int], allow_deletes: bool
) -> None:
    problems = []
    for name in sources:
        read, kept, swept = (counts[f"{what}:{name}"] for what in ("read", "kept", "swept"))
        read += counts[f"unread:{name}"] + counts[f"surveyed:{name}"]
        if manifest.get(name, read) != read:
            problems.append(f"{name} has {read:,} rows, but _counts.json says {manifest[name]:,}")
        elif allow_deletes:
            continue
        elif swept > MAX_SWEPT_SHARE * (kept + swept):
            problem = f"the snapshot would delete {swept:,} of the {kept + swept:,} rows of {name}"
            problems.append(f"{problem}; if it is not cut short, add --allow-deletes")
        elif swept and counts[f"keyless:{name}"]:
            problem = f"the snapshot would delete {swept:,} rows of {name}, but has bad records"
            problems.append(f"{problem} that may be those rows; if not, add --allow-deletes")
        elif not read and name not in manifest:
            problems.append(f"the snapshot has no rows of {name}; if so, add --allow-deletes")
    if problems:
        raise Implausible("\n".join(problems))


def _is_followed(state: State, upstream: Upstream) -> bool:
    """A program's own Worker does not say how far it has got."""
    readers = (each for each in heartbeats(state) if each.id != DUMP and each.input != OWN_INPUT)
    readers = (each for each in readers if each.upstream == upstream.name)
    return any(each.ended != "finished" and each.seen > now_ms() - LOST_MS for each in readers)
