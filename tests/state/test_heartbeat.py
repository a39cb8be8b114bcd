from tests.support.catalog import JOB
from tidemill.model.times import now_ms
from tidemill.state.heartbeat import Reporter, share
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Place
from tidemill.stores.memory import MemoryStore


def test_a_reader_that_beats_but_writes_nothing_loses_its_partitions():
    state = State(JOB, MemoryStore())
    for written, expected in (now_ms(), {0, 2}), (now_ms() - 10_000, {0, 1, 2, 3}):
        Reporter(state, Heartbeat("b", input="q", places={"1": Place("", 0, written)})).beat({})
        assert share(state, "a", 4, "q") == expected
        assert share(state, "a", 4) == {0, 2}
