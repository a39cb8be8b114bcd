"""HDFS and YARN on one node, laid out as a HADOOP_HOME."""

import json
import shlex
import subprocess
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .java import LOG4J, flags, java, resolve, write_site
from .process import HOST, Process, bare_path

NAME_NODE = Process("hadoop", "namenode", 8020)
DATA_NODE = Process("hadoop", "datanode", 9866)
RESOURCE_MANAGER = Process("hadoop", "resourcemanager", 8088)
NODE_MANAGER = Process("hadoop", "nodemanager", 8042)
PROCESSES = (NAME_NODE, DATA_NODE, RESOURCE_MANAGER, NODE_MANAGER)

Settings = Mapping[str, dict[str, object]]

PARTS = (
    "common",
    "hdfs",
    "hdfs-client",
    "yarn-server-resourcemanager",
    "yarn-server-nodemanager",
    "yarn-server-timelineservice",
    "mapreduce-client-app",
    "mapreduce-client-jobclient",
    "mapreduce-client-shuffle",
)
QUICK_START = "-XX:TieredStopAtLevel=1"
COMMAND = """\
#!/bin/sh
case "$1" in
  fs) main=fs.FsShell ;;
  jar) main=util.RunJar ;;
  haadmin) main=hdfs.tools.DFSHAAdmin ;;
  job) main=mapred.JobClient ;;
  version) main=util.VersionInfo ;;
  *) echo "usage: hadoop fs|jar|job|version ..." >&2; exit 2 ;;
esac
shift
exec {java} "org.apache.hadoop.$main" "$@"
"""


def jars() -> Path:
    return resolve(
        "hadoop",
        *(f"org.apache.hadoop:hadoop-{part}:3.5.0" for part in PARTS),
        "org.apache.hadoop:hadoop-hdfs:3.5.0:tests",  # has the web applications
        "org.apache.hadoop:hadoop-streaming:3.4.2",  # not every Maven mirror has a later one
    )


def start() -> None:
    start_as(PROCESSES, {}, (), {})
    NODE_MANAGER.wait_until(
        lambda: _ask(8088, "ws/v1/cluster/metrics")["clusterMetrics"]["activeNodes"]
    )
    state = "jmx?qry=Hadoop:service=NameNode,name=FSNamesystemState"
    DATA_NODE.wait_until(lambda: _ask(9870, state)["beans"][0]["NumLiveDataNodes"])


def start_as(
    processes: Sequence[Process], more: Settings, options: Sequence[str], env: dict[str, str]
) -> None:
    """Start these four, in their own folder, with more settings by file and options for Java."""
    name_node, data_node, resource_manager, node_manager = processes
    home = name_node.folder
    _lay_out(home, jars(), more, options)

    def daemon(main: str, *arguments: str) -> list[str]:
        main = f"org.apache.hadoop.{main}"
        return java(home / "conf", jars(), "512m", QUICK_START, *options, main, *arguments)

    main = "hdfs.server.namenode.NameNode"
    if not (home / "data" / "dfs" / "name").exists():
        name_node.prepare(daemon(main, "-format"))
    env = env | {"PATH": bare_path(), "HADOOP_HOME": str(home)}
    settings = subprocess.check_output(
        ["java", "-XshowSettings:properties", "-version"], text=True, stderr=subprocess.STDOUT
    )
    env["JAVA_HOME"] = settings.partition("java.home = ")[2].splitlines()[0]
    name_node.start(daemon(main), env)
    data_node.start(daemon("hdfs.server.datanode.DataNode"), env)
    resource_manager.start(daemon("yarn.server.resourcemanager.ResourceManager"), env)
    node_manager.start(daemon("yarn.server.nodemanager.NodeManager"), env)


def _ask(port: int, path: str) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{HOST}:{port}/{path}", timeout=60) as response:
        return json.load(response)


def _lay_out(home: Path, jars: Path, more: Settings, java_options: Sequence[str]) -> None:
    conf = home / "conf"

    def write(name: str, settings: dict[str, object]) -> None:
        write_site(conf / name, settings | more.get(name, {}))

    for folder in conf, home / "bin":
        folder.mkdir(exist_ok=True)
    client = shlex.join(java(conf, jars, "512m", QUICK_START, *java_options))
    (home / "bin" / "hadoop").write_text(COMMAND.format(java=client))
    (home / "bin" / "hadoop").chmod(0o755)
    if not (link := home / "hadoop-streaming.jar").exists():
        link.symlink_to(next(jars.glob("hadoop-streaming-*.jar")))
    # mrjob takes any line before "No such file" for a failure.
    quiet = "log4j.logger.org.apache.hadoop.util.NativeCodeLoader=ERROR\n"
    (conf / "log4j.properties").write_text(LOG4J + quiet)
    write(
        "core-site.xml",
        {"fs.defaultFS": f"hdfs://{HOST}:{NAME_NODE.port}", "hadoop.tmp.dir": home / "data"},
    )
    write(
        "hdfs-site.xml",
        {
            "dfs.replication": 1,
            "dfs.namenode.http-address": f"{HOST}:9870",
            "dfs.namenode.safemode.extension": 0,
            "dfs.datanode.hostname": "localhost",
            "dfs.datanode.address": f"{HOST}:{DATA_NODE.port}",
            "dfs.datanode.http.address": f"{HOST}:9864",
            "dfs.datanode.ipc.address": f"{HOST}:9867",
        },
    )
    write(
        "yarn-site.xml",
        {
            "yarn.resourcemanager.hostname": HOST,
            "yarn.nodemanager.hostname": HOST,
            "yarn.nodemanager.bind-host": HOST,
            # Even a job with no reducers asks for it.
            "yarn.nodemanager.aux-services": "mapreduce_shuffle",
            "yarn.nodemanager.env-whitelist": "JAVA_HOME,PATH",
            "yarn.nodemanager.log-dirs": home / "logs",
            "yarn.nodemanager.resource.memory-mb": 3072,
            "yarn.nodemanager.vmem-check-enabled": "false",
            "yarn.nodemanager.pmem-check-enabled": "false",
            "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
            "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
            "yarn.application.classpath": f"{conf},{jars}/*",
        },
    )
    write(
        "capacity-scheduler.xml",
        {
            "yarn.scheduler.capacity.root.queues": "default",
            "yarn.scheduler.capacity.root.default.capacity": 100,
        },
    )
    options = " ".join((*flags(), QUICK_START, *java_options, "-Xmx512m"))
    write(
        "mapred-site.xml",
        {
            # Without this, a job passes without touching YARN.
            "mapreduce.framework.name": "yarn",
            "mapreduce.application.classpath": f"{conf},{jars}/*",
            "mapreduce.map.java.opts": options,
            "mapreduce.map.memory.mb": 1024,
            "mapreduce.client.progressmonitor.pollinterval": 200,
            "yarn.app.mapreduce.am.command-opts": options,
            "yarn.app.mapreduce.am.resource.mb": 1024,
            "yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms": 200,
        },
    )
