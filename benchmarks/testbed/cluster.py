"""HBase on HDFS with two region servers and two gateways, and Kafka. It needs root."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from scripts.servers import hadoop, hbase, kafka
from scripts.servers.java import FLAGS, LOG4J, LOG4J2, write_site

BRIDGE, NETWORK = "tidemill0", "10.213.0"
HOSTS = "master", "region1", "region2", "worker1", "worker2"
ADDRESS = {host: f"{NETWORK}.{number}" for number, host in enumerate(HOSTS, 2)}
REGIONS, WORKERS = HOSTS[1:3], HOSTS[3:]
GATEWAYS = ",".join(f"{ADDRESS[host]}:9090" for host in REGIONS)
BROKER = f"{ADDRESS['master']}:9092"
SESSION_S = 15
"""How long ZooKeeper takes to give a region server up. HBase's default is 90."""


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self._running = folder, dict[str, subprocess.Popen[bytes]]()

    @contextmanager
    def up(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._connect_hosts(stack)
            stack.callback(lambda: list(map(self.kill, list(self._running))))
            self._configure()
            self._start_hdfs()
            self._start_kafka()
            self._hbase("master", "zookeeper", "zookeeper.HQuorumPeer", 2181)
            self._hbase("master", "master", "master.HMaster", 16000, "start")
            for host in REGIONS:
                self.start_region_server(host)
                self.start_gateway(host)
            self._admin = self.start(
                "master", "admin", self._java("master", hbase.jars(), str(hbase.ADMIN)), pipes=True
            )
            yield

    def start_region_server(self, host: str) -> None:
        self._hbase(host, f"{host}-server", "regionserver.HRegionServer", 16020, "start")

    def start_gateway(self, host: str) -> None:
        self._hbase(host, f"{host}-gateway", "thrift.ThriftServer", 9090, "-b", ADDRESS[host])

    def administer(self, command: str) -> None:
        assert self._admin.stdin and self._admin.stdout
        self._admin.stdin.write(f"{command}\n".encode())
        self._admin.stdin.flush()
        assert b"done\n" in self._admin.stdout, f"see {self.folder}/admin.log"

    def plug(self, host: str, is_in: bool) -> None:
        _ip("link", "set", f"tm-{host}", "up" if is_in else "down")

    def start(
        self,
        host: str,
        name: str,
        command: Sequence[object],
        env: Mapping[str, str] = {},
        pipes: bool = False,
    ) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                ["ip", "netns", "exec", f"tidemill-{host}", *map(str, command)],
                cwd=self.folder,
                env={**os.environ, **env},
                stdin=subprocess.PIPE if pipes else subprocess.DEVNULL,
                stdout=subprocess.PIPE if pipes else log,
                stderr=log,
                start_new_session=True,
            )
        return self._running[name]

    def kill(self, name: str) -> None:
        with suppress(ProcessLookupError):
            os.killpg((process := self._running.pop(name)).pid, signal.SIGKILL)
        process.wait()

    def _connect_hosts(self, stack: ExitStack) -> None:
        _ip("link", "add", BRIDGE, "type", "bridge")
        stack.callback(_ip, "link", "del", BRIDGE)
        _ip("address", "add", f"{NETWORK}.1/24", "dev", BRIDGE)
        _ip("link", "set", BRIDGE, "up")
        for host, address in ADDRESS.items():
            _ip("netns", "add", space := f"tidemill-{host}")
            stack.callback(_ip, "netns", "del", space)
            _ip(
                "link", "add", cable := f"tm-{host}", "type", "veth", "peer", "eth0", "netns", space
            )
            stack.callback(_ip, "link", "del", cable)
            _ip("link", "set", cable, "master", BRIDGE, "up")
            _ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
            for device in "lo", "eth0":
                _ip("-n", space, "link", "set", device, "up")

    def _configure(self) -> None:
        for host in "master", *REGIONS:
            (conf := self.folder / host).mkdir()
            names = [f"{address} {name}" for name, address in ADDRESS.items()]
            names += "127.0.0.1 localhost", f"{ADDRESS[host]} {socket.gethostname()}"
            (conf / "hosts").write_text("\n".join(names))
            (conf / "log4j.properties").write_text(LOG4J)
            (conf / "log4j2.properties").write_text(LOG4J2)
            common = {"fs.defaultFS": "hdfs://master:8020", "hadoop.tmp.dir": self.folder / "hdfs"}
            write_site(conf / "core-site.xml", common)
            write_site(
                conf / "hdfs-site.xml", {"dfs.replication": 1, "dfs.datanode.hostname": "master"}
            )
            local = hbase.settings(conf).items()
            write_site(
                conf / "hbase-site.xml",
                {
                    name: value
                    for name, value in local
                    if "ddress" not in name and "unsafe" not in name
                }
                | {
                    "hbase.cluster.distributed": "true",
                    "hbase.rootdir": "hdfs://master:8020/hbase",
                    "hbase.zookeeper.quorum": "master",
                    "hbase.master.hostname": "master",
                    "hbase.unsafe.regionserver.hostname": host,
                    "zookeeper.session.timeout": 1000 * SESSION_S,
                    "hbase.ipc.client.connect.max.retries": 0,
                },
            )

    def _start_hdfs(self) -> None:
        node = "org.apache.hadoop.hdfs.server.{}.{}".format
        name_node = self._java("master", hadoop.jars(), node("namenode", "NameNode"))
        assert not self.start("master", "format", [*name_node, "-format"]).wait()
        self._serve("master", "namenode", name_node, 8020)
        data_node = self._java("master", hadoop.jars(), node("datanode", "DataNode"))
        self._serve("master", "datanode", data_node, 9866)

    def _start_kafka(self) -> None:
        text = kafka.SETTINGS.replace("PLAINTEXT://127.0.0.1:9092", f"PLAINTEXT://{BROKER}")
        (self.folder / "server.properties").write_text(text)
        formatting = self._java("master", kafka.jars(), *kafka.FORMAT)
        assert not self.start("master", "format", formatting).wait()
        broker = self._java("master", kafka.jars(), "kafka.Kafka", "server.properties")
        self._serve("master", "kafka", broker, 9092)

    def _hbase(self, host: str, name: str, main: str, port: int, *arguments: str) -> None:
        command = self._java(host, hbase.jars(), f"org.apache.hadoop.hbase.{main}", *arguments)
        self._serve(host, name, command, port)

    def _java(self, host: str, jars: Path, *arguments: str) -> list[str]:
        conf, quick = self.folder / host, ("-Xmx1g", "-XX:TieredStopAtLevel=1")
        hosts = f"-Djdk.net.hosts.file={conf}/hosts"
        return ["java", *quick, *FLAGS, hosts, "-cp", f"{conf}:{jars}/*", *arguments]

    def _serve(self, host: str, name: str, command: Sequence[str], port: int) -> None:
        process, deadline = self.start(host, name, command), time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((ADDRESS[host], port)) == 0:
                    return
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{name} did not start: see {self.folder}/{name}.log")
            time.sleep(0.2)


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)
