"""Two MySQL servers, 8.4 and 9, which can serve as two shards. `root` has no password."""

import getpass
import shutil
import subprocess
import sys
from pathlib import Path

from .process import CACHE, HOST, Process

SERVERS = {"8.4.2": Process("mysql", "8.4", 3308), "9.6.0": Process("mysql", "9", 3309)}
PROCESSES = tuple(SERVERS.values())


def start() -> None:
    for version, server in SERVERS.items():
        data = server.folder / f"data-{version}"
        command = [_installed(version), "--no-defaults", f"--datadir={data}"]
        command += [f"--user={getpass.getuser()}", "--performance-schema=OFF"]
        if not data.exists():
            server.prepare([*command, "--initialize-insecure"])
        server.start(
            [
                *command,
                f"--bind-address={HOST}",
                f"--port={server.port}",
                "--socket=mysql.sock",
                "--mysqlx=OFF",
                f"--server-id={server.port}",
                "--binlog-row-metadata=FULL",
                "--sync-binlog=0",
                "--innodb-flush-log-at-trx-commit=2",
            ]
        )


def _installed(version: str) -> str:
    folder: Path = CACHE / f"mysql-{version}"
    if not (program := folder / "bin" / "mysqld").exists():
        if not shutil.which("micromamba"):
            raise SystemExit("mysql needs micromamba, to install conda-forge's build")
        print(f"Fetching MySQL {version} into {folder}", file=sys.stderr)
        create = "micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"
        subprocess.run([*create, "--prefix", folder, f"mysql-server={version}"], check=True)
    return str(program)
