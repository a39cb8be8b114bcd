"""A Kerberos realm for the secured servers."""

import os
import subprocess
from pathlib import Path

from .process import HOST, Process, program

KDC = Process("kdc", "krb5kdc", 8888)
PROCESSES = (KDC,)
HOME, REALM = KDC.folder, "TIDEMILL.TEST"
SERVERS = HOME / "servers.keytab"
PASSWORD = "not-a-secret"
JAVA_OPTIONS = (f"-Djava.security.krb5.conf={HOME}/krb5.conf",)
ENV = {"KRB5_CONFIG": str(HOME / "krb5.conf"), "KRB5_KDC_PROFILE": str(HOME / "kdc.conf")}
USERS = {"tidemill": "10h", "brief": "20s", "reader": "10h", "stranger": "10h"}
"""Each has a keytab of its name, and tickets that last this long."""

CLIENT = f"""\
[libdefaults]
default_realm = {REALM}
dns_canonicalize_hostname = false
dns_lookup_kdc = false
dns_lookup_realm = false
rdns = false
qualify_shortname = ""
udp_preference_limit = 1
# So that a ticket which has expired is soon refused.
clockskew = 5
[realms]
{REALM} = {{
  kdc = {HOST}:{KDC.port}
}}
"""
SERVER = f"""\
[kdcdefaults]
kdc_listen = {HOST}:{KDC.port}
kdc_tcp_listen = {HOST}:{KDC.port}
[realms]
{REALM} = {{
  database_name = {HOME}/principals
  key_stash_file = {HOME}/stash
  default_principal_flags = +preauth
}}
"""


def start() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    if not SERVERS.exists():
        (HOME / "krb5.conf").write_text(CLIENT)
        (HOME / "kdc.conf").write_text(SERVER)
        _run(program("kdb5_util", "krb5-kdc"), "create", "-s", "-P", PASSWORD)
        for user, life in USERS.items():
            _add(user, life, HOME / f"{user}.keytab")
        for service in "hbase", "hadoop", "HTTP":
            _add(f"{service}/localhost", "1d", SERVERS)
    KDC.start([program("krb5kdc", "krb5-kdc"), "-n"], ENV)


def _add(principal: str, life: str, keytab: Path) -> None:
    admin = program("kadmin.local", "krb5-admin-server")
    _run(admin, "addprinc", "-randkey", "-maxlife", life, principal)
    _run(admin, "ktadd", "-k", keytab, principal)


def _run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], cwd=HOME, env=os.environ | ENV, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.decode()}")
