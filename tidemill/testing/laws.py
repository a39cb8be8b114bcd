"""The laws that a source or a sink must keep for parity to hold. Both run the real connector."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tidemill.core.database import Database
from tidemill.core.sink import as_updates, open_sink
from tidemill.core.source import Source, source_class
from tidemill.jobfile.load import load_job
from tidemill.model.records import Record
from tidemill.runtime import passes
from tidemill.runtime.driver import Driver
from tidemill.runtime.profile import Profile
from tidemill.state.rows import RowCodec
from tidemill.state.state import State

TEXTS = "plain", 'it\'s "quoted", a|b\\c', "茶\n'); drop table item;--"
JOB = """
name: laws
versions: {versions}
sources: {{item: {{key: id, fields: {{id: int, name: str}}}}}}
tables: {{item_copy: {{row_per: item, fields: {{id: int, name: str}}}}}}
chains: {{item: {{save: {{use: put, input: item, table: item_copy}}}}}}
"""


def check_source(
    url: str,
    put: Callable[[Record], object],
    delete: Callable[[Record], object],
    *,
    versions: str = "lsn",
    **params: Any,
) -> None:
    """Raise AssertionError, with the law that is broken, unless a source loses no change.

    `url` leads to an empty table `item`, with the key `id` and the text `name`. `put` and `delete`
    change a row of it. `versions` is as in a job, and `params` are the profile's section.
    """
    name, kind = source_class(url)
    truth: dict[int, Record] = {}

    def change(round: int) -> None:
        for id in range(round, round + len(TEXTS)):
            put(row := {"id": id, "name": TEXTS[id - round]})
            truth[id] = row
        delete(truth.pop(round + 1))

    with _driver(versions, {name: params}) as driver:
        state, input = driver.state, driver.input(url, until_idle=True)

        def require(law: str) -> None:
            found = {r["id"]: r for r in RowCodec(state.job.table("item_copy")).export(state.store)}
            assert found == truth, f"{law}: expected {truth}, got {found}"

        for round in (
            (0, 2) if kind.snapshot is not Source.snapshot or issubclass(kind, Database) else ()
        ):
            change(round)
            passes.full(driver, url, passes.Flags(allow_deletes=True))
            require("a snapshot holds every row, and no others")
        if not kind.feed:
            assert truth, "a source gives a snapshot, changes or both"
            return
        change(3)
        driver.stream(url, until_idle=True)
        require("the snapshot and the changes from its position on give the table")
        assert not driver.stream(url, until_idle=True)["changes"], (
            "a feed starts where it committed"
        )
        change(4)
        with closing(kind.feed(input, state)) as feed:
            while feed.poll(2):
                pass
        driver.stream(url, until_idle=True)
        require("changes that were read and not committed are given again")
        state.forget_positions()
        driver.stream(url, until_idle=True)
        require("a change that is read twice has the same position both times")


def check_sink(url: str, read: Callable[[], Iterable[Record]], **params: Any) -> None:
    """Raise AssertionError, with the law that is broken, unless a sink ends equal to its table.

    `url` leads to an empty place for rows with the key `id` and the text `name`, and `read` returns
    the rows that are there. `params` are the profile's section.
    """
    name = url.partition("://")[0]
    with _driver("lsn", {name: params}) as driver:
        table, rows = driver.state.job.table("item_copy"), dict(enumerate(TEXTS))
        codec, (old, new, newer) = RowCodec(table), (driver.state.ticket() for _ in range(3))

        def write(
            law: str, ticket: int, names: Mapping[int, str | None], expected: Mapping[int, str]
        ) -> None:
            records = {
                id: None if text is None else {"id": id, "name": text} for id, text in names.items()
            }
            cells = {b"%d" % id: codec.cells(r) if r else {} for id, r in records.items()}
            # A new instance each time, as in another worker, or in the same one after a crash.
            with closing(open_sink(name, url, driver.state, driver.tuning, table)) as sink:
                sink.write(as_updates(table, cells, ticket))
            found = sorted((row["id"], row["name"]) for row in read())
            assert found == sorted(expected.items()), f"{law}: expected {expected}, got {found}"

        write("rows arrive as they are", new, rows, rows)
        write("a repeat changes nothing", new, rows, rows)
        write("an older ticket never replaces or deletes a row", old, {0: "old", 1: None}, rows)
        left = {0: "newer", 2: rows[2]}
        write("a newer ticket replaces and deletes", newer, {0: "newer", 1: None, 9: None}, left)
        write("an older ticket never brings a deleted row back", new, {1: "old", 9: "old"}, left)


@contextmanager
def _driver(versions: str, connectors: dict[str, Any]) -> Iterator[Driver]:
    with tempfile.TemporaryDirectory(prefix="tidemill-") as folder:
        Path(folder, "job.yaml").write_text(JOB.format(versions=versions))
        profile = Profile(job := load_job(folder))
        profile.tune(connectors=connectors, processes=1)
        with profile.store() as store, closing(profile.container("local")) as container:
            yield Driver(State(job, store), container, profile.conf)
