"""The commands that show what is wrong with a table, and put it right."""

import csv
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tidemill.cli import terminal
from tidemill.cli.shared import (
    AllowDeletes,
    AllowGap,
    AsOf,
    BasedOn,
    Conf,
    JobPath,
    On,
    Scratch,
    Store,
    Summary,
    drive,
    live_job,
    summary,
    written,
)
from tidemill.connectors.files.parts import Part, kind_of, read_part
from tidemill.connectors.files.reader import Unreadable
from tidemill.model.errors import InputError, TidemillError, WrongRows
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec
from tidemill.operations import backfill as backfilling
from tidemill.operations.history import recorded
from tidemill.operations.letters import describe
from tidemill.operations.letters import drop as drop_letters
from tidemill.operations.letters import replay as replay_letters
from tidemill.operations.verify import Verification
from tidemill.operations.verify_replay import ReplayVerification
from tidemill.runtime.driver import Driver
from tidemill.runtime.loading import Flags
from tidemill.runtime.profile import Profile
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import Difference

ROWS_SHOWN = 50


class Fixed(msgspec.Struct):
    id: str
    record: str = ""


def verify(
    job: JobPath,
    input: Annotated[
        list[str] | None, typer.Option(help="Compare with a dump of this snapshot. Takes NAME=.")
    ] = None,
    as_of: AsOf = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Check about this many roots.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Mend the wrong rows.")] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print every wrong row as JSON, and a summary on stderr.")
    ] = False,
    scratch: Scratch = None,
    based_on: BasedOn = "",
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Compute every row again, and compare it with the stored one. Exits 1 if any is wrong."""
    shown = 0

    def report(difference: Difference, repaired: bool) -> None:
        nonlocal shown
        shown += 1
        if json:
            print(msgspec.json.encode(_as_json(difference) | {"repaired": repaired}).decode())
        elif shown <= ROWS_SHOWN:
            print(_as_text(difference, repaired))
        elif shown == ROWS_SHOWN + 1:
            print("... --json lists them all")

    def run(driver: Driver) -> Counter[str]:
        kind = Verification if driver.state.job.is_flat else ReplayVerification
        return kind(driver, input, as_of, scratch, sample, repair).run(report)

    with summary("verify", json, sys.stderr) as found:
        found["counts"] = counts = drive("verify", job, on, conf, store, run, based_on=based_on)
        if left := counts["wrong"] - counts["repaired"]:
            hint = ": a step or a receiver refuses them, or a cell is dated in the future" * repair
            if input and not (repair or as_of):
                hint = "; if the snapshot has no _as_of and the stream is ahead of it, give --as-of"
            raise WrongRows(f"{left:,} {'row is' if left == 1 else 'rows are'} wrong{hint}")
    print("0 rows are wrong" + " now" * bool(counts["wrong"]), file=sys.stderr)


def backfill(
    job: JobPath,
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    input: Annotated[list[str], typer.Option(help="A snapshot, as for `full`.")],
    key: Annotated[
        list[str] | None, typer.Option(help="A row's key. Commas part the values of a longer one.")
    ] = None,
    keys: Annotated[
        str | None, typer.Option(help="CSV or JSON Lines, with the fields of the key.")
    ] = None,
    where: Annotated[str, typer.Option(help="An expression that picks the rows.")] = "",
    as_of: AsOf = None,
    allow_deletes: AllowDeletes = False,
    allow_gap: AllowGap = False,
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Load some rows of a source again. Nothing outside them is touched."""

    def run(driver: Driver) -> Counter[str]:
        schema = backfilling.source_named(driver.state, source)
        is_single = len(schema.key.fields) == 1
        given = [schema.key.require([k] if is_single else next(csv.reader([k]))) for k in key or ()]
        given += _read_keys(schema, keys) if keys else ()
        if bool(given) == bool(where):
            raise TidemillError("give either --where, or some keys by --key or --keys")
        scope, flags = (
            backfilling.Scope(source, given, where),
            Flags(as_of, allow_deletes, allow_gap),
        )
        return backfilling.backfill(driver, scope, input, flags)

    with summary("backfill", json) as found:
        found["counts"] = drive("backfill", live_job(job, conf, store), "local", conf, store, run)


def _read_keys(source: SourceSchema, path: str) -> Iterator[bytes]:
    key = source.view.key
    fields = {field: kind.name for field, kind in zip(key.fields, key.types, strict=True)}
    listed = SourceSchema(source.name, SourceSpec(key=list(fields), fields=fields))
    with read_part(listed, Part(source.name, path, kind_of(path))) as records:
        for raw in records:
            if isinstance(raw, Unreadable):
                raise raw.error
            yield key.of(raw)


def dead_letters(
    job: JobPath,
    replay: Annotated[bool, typer.Option("--replay", help="Try them again.")] = False,
    fixed: Annotated[
        Path | None, typer.Option(help="Replay with the records of this edited listing.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(help="Remove the one with this id, or `all`.")
    ] = None,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """List the records that the error budget let a run pass by, as JSON Lines."""
    with written(job, conf, store, or_staged=True) as state:
        if drop:
            with recorded(state, "dead-letters --drop") as figures:
                figures["dropped letters"] = count = drop_letters(state, drop)
            print(terminal.counted(count, "dead letter(s) dropped"), file=sys.stderr)
        if replay or fixed:
            with recorded(state, "dead-letters --replay") as figures:
                _replay(state, Profile(state.job, conf), fixed, figures)
        elif not drop:
            for letter in DeadLetters(state):
                print(msgspec.json.encode(describe(letter)).decode())


def _replay(state: State, profile: Profile, fixed: Path | None, figures: Counter[str]) -> None:
    counts, errors = replay_letters(state, profile.conf.worker, _read_fixed(fixed) if fixed else {})
    figures.update(terminal.figures(counts))
    print(terminal.describe(counts) if counts["replayed"] else "none replayed", file=sys.stderr)
    if errors:
        left = terminal.counted(len(errors), "dead letter(s) left")
        raise TidemillError("\n".join([*errors, left]))


def _read_fixed(path: Path) -> dict[str, bytes]:
    try:
        decoder = msgspec.json.Decoder(Fixed)
        lines = decoder.decode_lines(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    return {line.id: line.record.encode() for line in lines}


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _as_json(difference: Difference) -> dict[str, Any]:
    cells = {
        _text(name): {"expected": _text(expected), "stored": _text(stored)}
        for name, (expected, stored) in sorted(difference.cells.items())
    }
    listed = {"table": difference.table, "row": _text(difference.row), "kind": difference.kind}
    return listed | ({"error": difference.error} if difference.error else {"cells": cells})


def _as_text(difference: Difference, repaired: bool) -> str:
    lines = [f"{difference.table} {_text(difference.row)!r}: {difference.kind}"]
    lines[0] += " (repaired)" * repaired
    lines += [f"  {difference.error}"] * bool(difference.error)
    for name, values in sorted(difference.cells.items()):
        expected, stored = ("no cell" if v is None else repr(_text(v[:200])) for v in values)
        lines.append(f"  {_text(name)}: expected {expected}, stored {stored}")
    return "\n".join(lines)
