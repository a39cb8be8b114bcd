"""Changes to the catalog job, for tests that call a writer themselves."""

from tests.support.helpers import CATALOG
from tidemill.jobfile.load import load_job
from tidemill.model.change import upsert, version
from tidemill.state.rows import RowCodec

JOB = load_job(CATALOG)


def change(source, position, **row):
    return upsert(JOB.sources[source], row, version(0, (0, position, 0)))


def renamed(position):
    return [change("seller", position, id=7, name=f"v{position}")]


def names(store):
    rows = sorted(RowCodec(JOB.table("catalog")).export(store), key=lambda row: row["id"])
    return [row["seller_name"] for row in rows]
