"""A Flink session cluster, Beam's job server in front of it, and a pool of Python workers."""

import os
import sys
from pathlib import Path

from .java import java, resolve
from .process import HOST, Process

JOB_MANAGER = Process("flink", "jobmanager", 8081)
TASK_MANAGER = Process("flink", "taskmanager", 6122)
JOB_SERVER = Process("flink", "jobserver", 8099)
WORKER_POOL = Process("flink", "workers", 50000)
PROCESSES = (JOB_MANAGER, TASK_MANAGER, JOB_SERVER, WORKER_POOL)

PARTS = ("runtime", "runtime-web", "clients", "streaming-java", "java")
# Flink's own start scripts would work the memory sizes out.
SETTINGS = f"""\
jobmanager.rpc.address: {HOST}
jobmanager.bind-host: {HOST}
rest.address: {HOST}
rest.bind-address: {HOST}
taskmanager.host: {HOST}
taskmanager.bind-host: {HOST}
taskmanager.rpc.port: {TASK_MANAGER.port}
taskmanager.numberOfTaskSlots: 2
taskmanager.cpu.cores: 2
taskmanager.memory.task.heap.size: 512m
taskmanager.memory.task.off-heap.size: 128m
taskmanager.memory.framework.heap.size: 128m
taskmanager.memory.framework.off-heap.size: 128m
taskmanager.memory.managed.size: 128m
taskmanager.memory.network.min: 64m
taskmanager.memory.network.max: 64m
taskmanager.memory.jvm-metaspace.size: 256m
taskmanager.memory.jvm-overhead.min: 192m
taskmanager.memory.jvm-overhead.max: 192m
"""


def start() -> None:
    jars = resolve(
        "flink",
        # The parts of the job server, since not every Maven mirror has the bundle.
        "org.apache.beam:beam-runners-flink-1.20:2.77.0",
        *(f"org.apache.flink:flink-{part}:1.20.5" for part in PARTS),
        "org.slf4j:slf4j-simple:2.0.16",
    )
    home = JOB_MANAGER.folder
    (home / "tmp").mkdir(exist_ok=True)
    (home / "config.yaml").write_text(SETTINGS)

    def daemon(heap: str, main: str, *arguments: str) -> list[str]:
        scratch = f"-Djava.io.tmpdir={home / 'tmp'}"
        return java(None, jars, heap, scratch, f"org.apache.{main}", *arguments)

    conf = "--configDir", str(home)
    JOB_MANAGER.start(
        daemon("512m", "flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint", *conf)
    )
    TASK_MANAGER.start(daemon("768m", "flink.runtime.taskexecutor.TaskManagerRunner", *conf))
    JOB_SERVER.start(
        daemon(
            "512m",
            "beam.runners.flink.FlinkJobServerDriver",
            f"--job-host={HOST}",
            f"--job-port={JOB_SERVER.port}",
            "--expansion-port=-1",
            f"--flink-master={HOST}:{JOB_MANAGER.port}",
        )
    )
    pool = Path(__file__).with_name("worker_pool.py")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # it runs `python`
    WORKER_POOL.start([sys.executable, "-P", pool, f"{HOST}:{WORKER_POOL.port}"], path)
