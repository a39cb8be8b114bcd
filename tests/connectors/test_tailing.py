import json
import shutil

import pytest

from tests.support.helpers import CATALOG
from tidemill import TidemillError, load_job
from tidemill.connectors.files.tail import FileFeed
from tidemill.core.feed import Input
from tidemill.state.state import State


def line(key):
    source = {"table": "seller", "file": "log.1", "pos": key}
    after = {"id": key, "name": "x", "country": None}
    return json.dumps({"op": "c", "after": after, "source": source}) + "\n"


@pytest.fixture
def follow(store):
    state, feeds = State(load_job(CATALOG), store), []
    state.join()

    def follow(path):
        feeds.append(feed := FileFeed(Input(str(path), until_idle=True), state))

        def drain(commit=True):
            keys = []
            while batch := feed.poll(2):
                keys += [state.job.sources["seller"].key.decode(c.key)[0] for c in batch.changes]
                if commit and batch.commit:
                    batch.commit()
            return keys

        return drain

    yield follow
    for feed in feeds:
        feed.close()


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_half_written_line_waits_for_the_rest(follow, tmp_path):
    append(log := tmp_path / "log", line(1) + line(2)[:20])
    drain = follow(log)
    assert drain() == [1]
    append(log, line(2)[20:] + line(3).strip())
    assert drain() == [2, 3]


def test_a_new_reader_starts_at_the_last_commit(follow, tmp_path):
    append(log := tmp_path / "log", line(1))
    assert follow(log)() == [1]
    append(log, line(2))
    assert follow(log)(commit=False) == [2]
    assert follow(log)() == [2]
    assert follow(log)() == []


def test_rotation_by_renaming_and_by_truncating(follow, tmp_path):
    append(log := tmp_path / "log", line(1))
    drain = follow(log)
    assert drain() == [1]
    append(log, line(2))
    log.rename(tmp_path / "log.1")
    append(log, line(3) + line(4))
    assert drain() == [2, 3, 4]
    log.write_text(line(5) + line(6) + line(7))
    assert drain() == [5, 6, 7]


def test_a_folder_is_followed_as_files_appear(follow, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    append(folder / "b", line(1))
    append(folder / "_SUCCESS", "not a change")
    drain = follow(folder)
    assert drain() == [1]
    append(folder / "a", line(2))
    append(folder / "b", line(3))
    assert drain() == [2, 3]


def test_a_bad_line_is_named_and_read_again(follow, tmp_path):
    append(log := tmp_path / "log", line(1) + "\n" + line(2) + "oops\n" + line(3))
    with pytest.raises(TidemillError, match="log:4: expected one whole JSON object"):
        follow(log)()
    log.write_text(log.read_text().replace("oops\n", ""))
    assert follow(log)() == [2, 3]


@pytest.mark.parametrize("rotate", [shutil.move, shutil.copy])
def test_rotation_while_nobody_reads(follow, tmp_path, rotate):
    append(log := tmp_path / "log", line(1))
    assert follow(log)() == [1]
    append(log, line(2))
    rotate(log, tmp_path / "log.1")
    log.write_text(line(3))
    assert follow(log)() == [2, 3]


def test_a_writer_may_go_on_with_the_renamed_file(follow, tmp_path):
    append(log := tmp_path / "log", line(1))
    drain = follow(log)
    assert drain() == [1]
    log.rename(old := tmp_path / "old")
    log.touch()
    assert drain() == []
    append(old, line(2))
    append(log, line(3))
    assert drain() == [2, 3]
