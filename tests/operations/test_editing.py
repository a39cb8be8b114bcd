"""Edits of rules away from the repository: their text, their patch, and what may replace them."""

import subprocess
from dataclasses import replace

import pytest

from tests.support.helpers import driver, full, rebuild, table, write
from tidemill import load_job
from tidemill.jobfile.load import empty_job
from tidemill.model.errors import TakenOver, TidemillError
from tidemill.model.settings import Tuning
from tidemill.operations import deploy, editing, publish
from tidemill.runtime import revisions
from tidemill.runtime.loading import Flags
from tidemill.runtime.work import unpack
from tidemill.state.state import State

JOB = """\
name: door
sources:
  visit: {id: id, time: time, fields: {id: int, time: int, ip: str}}
variables:
  per_ip: {from: visit, by: ip, window: 1m, values: {hits: count}}  # each minute

# Whoever knocks too often.
rules:
  busy: {when: per_ip.hits > 2}

# The end.
shards: 1"""
VISITS = "id,time,ip\n" + "".join(f"{n},1700000000000,{ip}\n" for n, ip in enumerate("abbccc"))


class Door:
    def __init__(self, folder, store, text=JOB):
        self.folder, self.store = folder, store
        self.job = write(folder / "job", job_yaml=text.encode())
        self.state = State(empty_job("door", folder), store)
        revisions.adopt(State(load_job(self.job), store), Tuning())

    def draft(self, old, new):
        id = editing.running(self.state).id
        return editing.Draft(self.state, id, editing.Draft(self.state, id).text.replace(old, new))

    def edited(self, old, new):
        id = editing.running(self.state).id
        file = unpack(self.draft(old, new).files(), self.folder / f"{id} {new}")
        return State(replace(load_job(file), based_on=id), self.store)

    def apply(self, patch):
        subprocess.run(["git", "apply", "-"], input=patch.encode(), cwd=self.job, check=True)


@pytest.fixture
def door(tmp_path, store):
    return Door(tmp_path, store)


@pytest.mark.parametrize("text", [JOB, JOB + "\n", "\ufeff" + JOB.replace("\n", "\r\n")])
def test_an_edit_changes_its_own_lines_and_no_other_byte(text, tmp_path, store):
    door = Door(tmp_path, store, text)
    id = editing.running(door.state).id
    assert door.draft("", "").patch(id) == ""
    door.apply(door.draft("> 2", "> 1").patch(id))
    assert (door.job / "job.yaml").read_bytes() == text.replace("> 2", "> 1").encode()


def test_a_section_is_added_and_removed(tmp_path, store):
    door = Door(tmp_path, store, JOB.replace("rules:\n  busy: {when: per_ip.hits > 2}\n", ""))
    edit = door.edited("minute\n", "minute\nrules:\n  new: {when: per_ip.hits > 1}")
    publish.publish(edit, Tuning())
    assert list(edit.job.rules) == ["new"]
    assert not door.edited("rules:\n  new: {when: per_ip.hits > 1}", "").job.rules


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("per_ip.hits", "per_ip.hist", 5, "did you mean 'hits'"),
        ("window: 1m", "window: soon", 2, "soon"),
        ("  busy:", "busy:", 5, "indent `busy`"),
        ("rules:", "variables:", 4, "given twice"),
        ("> 2}", "> 2}\nreceivers: {}", 6, "only `variables` and `rules`"),
        ("> 2}", "> 2}\n? requires\n: [os]", None, "would change `requires` too"),
        ("> 2}", "> 2", 5, "expected"),
    ],
)
def test_a_mistake_is_placed_in_the_edited_text(door, old, new, line, message):
    mistake, *_ = door.draft(old, new).mistakes()
    assert mistake.line == line and message in mistake.text, mistake
    with pytest.raises(TidemillError, match=message):
        door.draft(old, new).files()


def test_of_two_edits_of_one_version_the_second_is_refused(door):
    first, second = door.edited("> 2", "> 1"), door.edited("> 2", "> 5")
    publish.publish(first, Tuning())
    with pytest.raises(TakenOver, match="but the store now runs"):
        publish.publish(second, Tuning())
    with pytest.raises(TakenOver, match="but the store now runs"):  # as if it had been past that
        revisions.take_over(second, Tuning(), lambda stored: stored)


def test_files_that_lack_an_edit_do_not_replace_it(tmp_path, store, embedded):
    door, archive = Door(tmp_path, store), write(tmp_path / "archive", visit_csv=VISITS)
    full(door.job, embedded, archive, processes=1)
    with driver(door.edited("> 2", "> 1").job, embedded, processes=1) as each:
        deploy.deploy(each, None, Flags())
    later = write(tmp_path / "later", job_yaml=JOB.replace("window: 1m", "window: 2m, every: 1m"))
    for attempt in (
        lambda: full(door.job, embedded, archive),
        lambda: rebuild(later, embedded),
        lambda: publish.publish(State(load_job(later), store), Tuning()),
    ):
        with pytest.raises(TidemillError, match=r"edits that these files lack: rules\.busy"):
            attempt()
    assert [ip for ip, _ in table(door.job, embedded, "busy")] == ["b", "c"]

    rebuild(
        publish.restored(State(load_job(later), store), editing.running(door.state).id), embedded
    )
    door.apply(editing.patch(door.state))  # the store's own copy of the files has not settled it
    with driver(door.job, embedded) as each:
        deploy.deploy(each, None, Flags())
    assert editing.patch(door.state) == ""
    rebuild(later, embedded)


def test_edits_add_up_outlast_the_kept_versions_and_can_be_given_up(door, monkeypatch):
    monkeypatch.setattr(revisions, "KEPT", 2)
    original = State(load_job(door.job), door.store)
    for old, new in ("> 2", "> 3"), ("count}", "count, n: count}"), ("> 3", "> 4"):
        publish.publish(door.edited(old, new), Tuning())
    assert revisions.is_superseded(original)  # so a stream that starts from them runs the store's
    patch = editing.patch(door.state)
    assert "+  busy: {when: per_ip.hits > 4}" in patch and "n: count" in patch

    earlier = publish.restored(original, publish.earlier_revision(door.state))
    publish.publish(State(earlier, door.store), Tuning(), restores=True)
    assert "+  busy: {when: per_ip.hits > 3}" in editing.patch(door.state)
    assert editing.forget(door.state) == ["rules.busy", "variables.per_ip"]
    publish.publish(original, Tuning())


def test_an_edit_back_to_the_original_is_kept_from_files_that_took_the_first(door):
    publish.publish(door.edited("> 2", "> 3"), Tuning())
    door.apply(editing.patch(door.state))
    publish.publish(door.edited("> 3", "> 2"), Tuning())
    with pytest.raises(TidemillError, match="edits that these files lack"):
        publish.publish(State(load_job(door.job), door.store), Tuning())
