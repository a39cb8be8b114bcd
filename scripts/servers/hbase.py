"""Standalone HBase and its Thrift gateway."""

import uuid
from pathlib import Path

import happybase
from thriftpy2.thrift import TException

from .java import LOG4J2, java, resolve, write_site
from .process import HOST, Process

MASTER = Process("hbase", "master", 16000)
GATEWAY = Process("hbase", "gateway", 9090)
PROCESSES = (MASTER, GATEWAY)
ADMIN = Path(__file__).with_name("Administer.java")


def jars() -> Path:
    return resolve(
        "hbase",
        "org.apache.hbase:hbase-server:2.6.4-hadoop3",
        # Not every Maven mirror has a later gateway. It is a client of the server above.
        "org.apache.hbase:hbase-thrift:2.6.1",
        "org.apache.logging.log4j:log4j-core:2.25.3",
        "org.apache.logging.log4j:log4j-slf4j-impl:2.25.3",
        "org.apache.logging.log4j:log4j-1.2-api:2.25.3",
        without=("org.apache.hadoop:hadoop-client", "org.slf4j:slf4j-reload4j"),
    )


def gateway_command(port: int, *options: str) -> list[str]:
    main = "org.apache.hadoop.hbase.thrift.ThriftServer"
    return java(MASTER.folder, jars(), "1g", main, "-b", HOST, "-p", str(port), *options)


def admin_command(conf: Path, *options: str, source: Path = ADMIN) -> list[str]:
    """Run a Java file with HBase's client. Ours takes a command from each line of its input."""
    return java(conf, jars(), "512m", "-XX:TieredStopAtLevel=1", *options, str(source))


def settings(home: Path) -> dict[str, object]:
    return {
        "hbase.tmp.dir": home / "data",
        "hbase.zookeeper.quorum": HOST,
        "hbase.zookeeper.property.clientPortAddress": HOST,
        "hbase.master.hostname": "localhost",
        "hbase.master.ipc.address": HOST,
        "hbase.regionserver.ipc.address": HOST,
        "hbase.unsafe.regionserver.hostname": "localhost",
        # A local file system cannot promise hsync.
        "hbase.unsafe.stream.capability.enforce": "false",
        "hbase.wal.provider": "filesystem",
        # The Maven jars lack the web applications.
        "hbase.master.info.port": -1,
        "hbase.regionserver.info.port": -1,
        "hbase.thrift.info.port": -1,
        # A busy laptop must not look like a dead server.
        "zookeeper.session.timeout.localHBaseCluster": 600_000,
        "hbase.hstore.time.to.purge.deletes": 86_400_000,
    }


def start() -> None:
    home = MASTER.folder
    (home / "log4j2.properties").write_text(LOG4J2)
    write_site(home / "hbase-site.xml", settings(home))
    MASTER.start(java(home, jars(), "3g", "org.apache.hadoop.hbase.master.HMaster", "start"))
    GATEWAY.start(gateway_command(GATEWAY.port))
    MASTER.wait_until(_creates_a_table)


def _creates_a_table() -> bool:
    """The ports open before the master is ready for work."""
    name = f"probe_{uuid.uuid4().hex}"
    try:
        connection = happybase.Connection(HOST, GATEWAY.port, timeout=30_000)
        connection.create_table(name, {"d": {}})
        connection.delete_table(name, disable=True)
        connection.close()
    except (OSError, TException):
        return False
    return True
