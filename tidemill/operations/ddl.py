"""Thrift cannot pre-split a table, so these are commands for `hbase shell`."""

from collections.abc import Iterable, Iterator

from tidemill.model.job import Job
from tidemill.state.layout import OWNERS_TABLE
from tidemill.state.mirror import Mirror
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.walks import link_prefix
from tidemill.stores.gateway import table_prefix
from tidemill.stores.memory import MemoryStore

FAMILY = "{NAME => 'd', VERSIONS => 1, BLOOMFILTER => 'ROW'}"


def create_tables(job: Job, prefix: str) -> Iterator[str]:
    """A region for each salt, and for each mirror, index and kind of link."""
    mirror = Mirror(state := State(job, MemoryStore()))
    indexes = (index.prefix for each in mirror.indexes.values() for index in each.values())
    sets = {link_prefix(c, r) for c in job.chains.values() for r in c.reads if r.needs_links}
    sets |= {index.prefix for each in mirror.key_indexes.of.values() for index in each}
    splits: dict[str, Iterable[bytes]] = {n: RowCodec(t).salts[1:] for n, t in job.tables.items()}
    splits |= {state.table: [*mirror.prefixes.values(), *indexes], state.sets: sets}
    splits[OWNERS_TABLE] = ()
    if ":" in prefix:
        yield f"create_namespace {_quoted(prefix.partition(':')[0].encode())}"
    for table, keys in splits.items():
        name = _quoted((table_prefix(prefix) + table).encode())
        listed = ", ".join(map(_quoted, sorted(keys)))
        yield f"create {name}, {FAMILY}" + (f", SPLITS => [{listed}]" if listed else "")


def _quoted(text: bytes) -> str:
    plain = (
        chr(n) if n < 128 and (chr(n).isalnum() or n in b"_.:|-") else f"\\x{n:02X}" for n in text
    )
    return f'"{"".join(plain)}"'
