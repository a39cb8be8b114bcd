"""Two MySQL servers, 8.4 and 9, which can serve as two shards. `root` has no password."""

import getpass

from . import certificates
from .process import HOST, Process, conda_package

SERVERS = {"8.4.2": Process("mysql", "8.4", 3308), "9.6.0": Process("mysql", "9", 3309)}
PROCESSES = tuple(SERVERS.values())


def start() -> None:
    for version, server in SERVERS.items():
        data = server.folder / f"data-{version}"
        program = str(conda_package("mysql-server", version, "mysql") / "bin" / "mysqld")
        command = [program, "--no-defaults", f"--datadir={data}"]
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
                f"--ssl-cert={certificates.make()}/server.pem",
                f"--ssl-key={certificates.FOLDER}/server.key",
                f"--server-id={server.port}",
                "--binlog-row-metadata=FULL",
                "--sync-binlog=0",
                "--innodb-flush-log-at-trx-commit=2",
            ]
        )
