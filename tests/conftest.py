import time
import uuid

import pytest

from tests.support.shop import History
from tidemill import open_store
from tidemill.operations import status
from tidemill.state import heartbeat, values


def pytest_addoption(parser):
    parser.addoption("--services", action="store_true", help="add the tests on real servers")
    parser.addoption("--slow", action="store_true", help="add the long tests on real servers")


def pytest_collection_modifyitems(config, items):
    """Server tests are left out or run, never skipped: a missing server is a failure."""
    unwanted = {name for name in ("services", "slow") if not config.getoption(name)}
    left_out = [item for item in items if unwanted & _marks(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def _marks(item):
    """Spark and Hadoop start slowly even in their local modes, so they count as servers."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_engine = any(value in ("spark", "hadoop") for value in values)
    return {mark.name for mark in item.iter_markers()} | ({"services"} if is_engine else set())


@pytest.fixture
def hbase():
    return f"hbase://127.0.0.1:9090/t{uuid.uuid4().hex[:10]}"


@pytest.fixture
def embedded(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=["embedded", pytest.param("hbase", marks=pytest.mark.services)])
def location(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def store(embedded):
    with open_store(embedded) as store:
        yield store


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    return History(tmp_path_factory.mktemp("history"), items=600, changes=1500)


@pytest.fixture
def later(monkeypatch):
    """Have `status` look from some seconds in the future."""

    def later(seconds):
        for module in heartbeat, values, status:
            monkeypatch.setattr(module, "now_ms", lambda: int(1000 * (time.time() + seconds)))

    return later
