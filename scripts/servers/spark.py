"""A standalone Spark master and one worker, from the jars that pyspark comes with."""

from importlib.util import find_spec
from pathlib import Path

from .process import HOST, Process, bare_path

MASTER = Process("spark", "master", 7077)
WORKER = Process("spark", "worker", 7078)
PROCESSES = (MASTER, WORKER)


def start() -> None:
    if not ((spec := find_spec("pyspark")) and spec.origin):
        raise SystemExit("spark needs pyspark: run scripts/install all,dev")
    home = Path(spec.origin).parent
    env = {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": HOST,
        "SPARK_DAEMON_MEMORY": "512m",
        "PATH": bare_path(),
    }

    def daemon(main: str, port: int, web_port: int) -> list[str]:
        place = "--host", HOST, "--port", str(port), "--webui-port", str(web_port)
        return [str(home / "bin" / "spark-class"), f"org.apache.spark.deploy.{main}", *place]

    no_rest = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
    MASTER.start(daemon("master.Master", MASTER.port, 7080), env | no_rest)
    size = "--cores", "2", "--memory", "2g", "--work-dir", str(WORKER.folder / "work")
    master = f"spark://{HOST}:{MASTER.port}"
    WORKER.start([*daemon("worker.Worker", WORKER.port, 7081), *size, master], env)
