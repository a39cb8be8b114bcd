"""MariaDB with a row binlog. Its `root` has no password."""

import getpass

from .process import HOST, Process, program

SERVER = Process("mariadb", "server", 3307)  # a system's own server may hold 3306
PROCESSES = (SERVER,)


def start() -> None:
    server = program("mariadbd", "mariadb-server")
    data = SERVER.folder / "data"
    common = "--no-defaults", f"--datadir={data}", f"--user={getpass.getuser()}"
    if not data.exists():
        install = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"]
        SERVER.prepare(install)
    SERVER.start(
        [
            server,
            *common,
            f"--bind-address={HOST}",
            f"--port={SERVER.port}",
            "--socket=mariadb.sock",
            "--character-set-server=utf8mb4",
            "--server-id=1",
            "--log-bin=mysql-bin",
            "--binlog-format=ROW",
            "--binlog-row-image=FULL",
            "--binlog-row-metadata=FULL",
            "--innodb-flush-log-at-trx-commit=2",
        ]
    )
