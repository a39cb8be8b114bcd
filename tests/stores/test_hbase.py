"""The facts about HBase that the protocol leans on, and what only the HBase store does."""

import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from Hbase_thrift import Mutation

from scripts.servers.hbase import gateway_command
from tests.support.helpers import CATALOG, connect, full
from tidemill import TidemillError, open_store


@pytest.fixture
def table(hbase):
    with connect(hbase) as connection:
        connection.create_table("facts", {"d": {"max_versions": 1}})
        yield connection.table("facts")


@pytest.mark.services
class TestFacts:
    def test_the_higher_timestamp_wins_whichever_comes_last(self, table):
        table.put(b"r", {b"d:a": b"new"}, timestamp=20)
        table.put(b"r", {b"d:a": b"old"}, timestamp=10)
        assert table.row(b"r") == {b"d:a": b"new"}

    def test_a_delete_hides_later_puts_at_or_below_its_timestamp(self, table):
        table.delete(b"r", [b"d"], timestamp=20)
        for timestamp in 19, 20, 21:
            table.put(b"r", {b"d:%d" % timestamp: b""}, timestamp=timestamp)
        assert list(table.row(b"r")) == [b"d:21"]

    def test_one_batch_applies_its_deletes_after_its_puts(self, table):
        with table.batch(timestamp=20) as batch:
            batch.delete(b"r", [b"d"])
            batch.put(b"r", {b"d:a": b"1"})
        assert table.row(b"r") == {}

    def test_counters_are_atomic_and_can_be_set_by_compare_and_swap(self, hbase, table):
        def count(_):
            with connect(hbase) as connection:
                return [connection.table("facts").counter_inc(b"r", b"d:n") for _ in range(50)]

        with ThreadPoolExecutor(4) as pool:
            assert sorted(n for run in pool.map(count, range(4)) for n in run) == [*range(1, 201)]

        def swap(expected):
            put = Mutation(False, b"d:n", struct.pack(">q", 1000))
            cell = table.name, b"r", b"d:n", struct.pack(">q", expected)
            return table.connection.client.checkAndPut(*cell, put, {})

        assert [swap(199), swap(200), table.counter_inc(b"r", b"d:n")] == [False, True, 1001]


@pytest.mark.services
def test_a_plain_client_sees_live_rows_as_text(hbase, history):
    full(CATALOG, hbase, history.snapshot)
    full(CATALOG, hbase, history.final, allow_deletes=True)
    with connect(hbase) as connection:
        rows = dict(connection.table("catalog").scan())
    assert rows.keys() == {b"%d" % key for key in history.after}
    for key, row in history.after.items():
        cells = rows[b"%d" % key]
        assert cells[b"d:title"].decode() == row["title"]
        assert cells[b"d:stock"] == b"%d" % row["stock"]
        assert (b"d:seller_name" in cells) == (row["seller_name"] is not None)


def test_a_gateway_that_never_answers_ends_in_an_error():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        location = f"hbase://127.0.0.1:{silent.getsockname()[1]}/x?timeout_s=0.1&retry_s=0.3"
        with open_store(location) as store, pytest.raises(TidemillError, match="timed out"):
            store.get("t", [b"a"])


def test_a_gateway_that_is_down_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with open_store(f"hbase://127.0.0.1:{closed.getsockname()[1]}/x") as store:
            with pytest.raises(TidemillError, match="is the Thrift gateway running"):
                store.probe()


@pytest.mark.services
def test_a_framed_gateway_takes_a_row_and_a_set_that_exceed_its_frame(hbase):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cells = {b"%060d" % n: bytes(40) for n in range(50_000)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(gateway_command(port, "--framed"), **quiet) as gateway:
        try:
            with open_store(hbase.replace("9090", str(port), 1) + "?transport=framed") as store:
                store.put("t", {b"wide": cells})
                store.enter("s", {b"wide": cells}, 2)
                assert store.get("t", [b"wide"]) == {b"wide": cells}
                assert dict(store.entries("s", [b"wide"], 10**6)) == {b"wide": list(cells)}
        finally:
            gateway.kill()
