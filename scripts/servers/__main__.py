import argparse
import shutil

from . import (
    debezium,
    flink,
    hadoop,
    hbase,
    kafka,
    kdc,
    mariadb,
    metrics,
    mysql,
    opensearch,
    postgres,
    redis,
    secure_hadoop,
    secure_hbase,
    spark,
)
from .process import HOST, STATE

MODULES = hbase, hadoop, kafka, spark, flink, mariadb, mysql, postgres, debezium
MODULES += opensearch, redis, metrics, kdc, secure_hbase, secure_hadoop
SERVICES = {module.__name__.rpartition(".")[2].replace("_", "-"): module for module in MODULES}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/services", description=f"Real servers on {HOST}.")
    parser.add_argument("action", choices=("start", "stop", "status"))
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SERVICES))
    args = parser.parse_args()
    if set(args.names) - set(SERVICES) or (args.action == "start" and not args.names):
        parser.error(f"name one or more of: {', '.join(SERVICES)}")

    down = False
    for name in args.names or SERVICES:
        service = SERVICES[name]
        if args.action == "start":
            (STATE / name).mkdir(parents=True, exist_ok=True)
            service.start()
        elif args.action == "stop":
            for process in reversed(service.PROCESSES):
                process.stop()
            if service in (postgres, opensearch):
                service.remove_data()
            shutil.rmtree(STATE / name, ignore_errors=True)
        for process in service.PROCESSES:
            pid = process.pid
            down |= not pid
            state = f"up on {HOST}:{process.port}, pid {pid}" if pid else "down"
            print(f"{process.name:24} {state}")
    raise SystemExit(args.action == "status" and bool(args.names) and down)


main()
