"""Thrift cannot pre-split a table, so these are for `hbase shell`, or for HBase's Java client."""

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
PROGRAM = """\
// Save this as CreateTables.java, and run: java -cp "$(hbase classpath)" CreateTables.java
import java.util.Arrays;
import org.apache.hadoop.hbase.*;
import org.apache.hadoop.hbase.client.*;
import org.apache.hadoop.hbase.regionserver.BloomType;
import org.apache.hadoop.hbase.util.Bytes;

public class CreateTables {
  public static void main(String[] arguments) throws Exception {
    try (Connection connection = ConnectionFactory.createConnection();
        Admin admin = connection.getAdmin()) {
CALLS
    }
  }

  static void create(Admin admin, String name, String... splits) throws Exception {
    TableName table = TableName.valueOf(name);
    if (admin.tableExists(table)) {
      System.out.println(name + " is there already, and stays as it is");
      return;
    }
    ColumnFamilyDescriptor family = ColumnFamilyDescriptorBuilder.newBuilder(Bytes.toBytes("d"))
        .setMaxVersions(1).setBloomFilterType(BloomType.ROW).build();
    byte[][] keys = Arrays.stream(splits).map(Bytes::fromHex).toArray(byte[][]::new);
    var described = TableDescriptorBuilder.newBuilder(table).setColumnFamily(family).build();
    admin.createTable(described, keys);
    System.out.println(name + " has " + admin.getRegions(table).size() + " region(s)");
  }
}"""


def for_the_shell(job: Job, prefix: str) -> Iterator[str]:
    for name, keys in _splits(job, prefix).items():
        listed = ", ".join(map(_quoted, keys))
        yield f"create {_quoted(name.encode())}, {FAMILY}" + f", SPLITS => [{listed}]" * bool(keys)


def for_java(job: Job, prefix: str) -> str:
    calls = (
        ", ".join([_quoted(name.encode()), *(f'"{key.hex()}"' for key in keys)])
        for name, keys in _splits(job, prefix).items()
    )
    return PROGRAM.replace("CALLS", "\n".join(f"      create(admin, {each});" for each in calls))


def _splits(job: Job, prefix: str) -> dict[str, list[bytes]]:
    """A region for each salt, and for each mirror, index and kind of link."""
    mirror = Mirror(state := State(job, MemoryStore()))
    indexes = (index.prefix for each in mirror.indexes.values() for index in each.values())
    sets = {link_prefix(c, r) for c in job.chains.values() for r in c.reads if r.needs_links}
    sets |= {index.prefix for each in mirror.key_indexes.of.values() for index in each}
    splits: dict[str, Iterable[bytes]] = {n: RowCodec(t).salts[1:] for n, t in job.tables.items()}
    splits |= {state.table: [*mirror.prefixes.values(), *indexes], state.sets: sets}
    splits[OWNERS_TABLE] = ()
    return {table_prefix(prefix) + table: sorted(keys) for table, keys in splits.items()}


def _quoted(text: bytes) -> str:
    plain = (
        chr(n) if n < 128 and (chr(n).isalnum() or n in b"_.:|-") else f"\\x{n:02X}" for n in text
    )
    return f'"{"".join(plain)}"'
