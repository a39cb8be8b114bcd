"""HDFS and YARN with Kerberos, under the name service `secured`. It takes the ports of `hadoop`."""

import os
import subprocess

from . import hadoop, kdc
from .process import Process

PROCESSES = tuple(
    Process("secure-hadoop", each.name.split()[1], each.port) for each in hadoop.PROCESSES
)
HOME = PROCESSES[0].folder
PRINCIPAL, WEB = (f"{service}/localhost@{kdc.REALM}" for service in ("hadoop", "HTTP"))
FILTER = "org.apache.hadoop.security.AuthenticationFilterInitializer"
PROXY = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
SETTINGS: hadoop.Settings = {
    "core-site.xml": {
        "fs.defaultFS": "hdfs://secured",
        "hadoop.security.authentication": "kerberos",
        "hadoop.http.filter.initializers": FILTER,
        "hadoop.http.authentication.type": "kerberos",
        "hadoop.http.authentication.kerberos.principal": WEB,
        "hadoop.http.authentication.kerberos.keytab": kdc.SERVERS,
        "hadoop.http.authentication.signature.secret.file": HOME / "cookie-secret",
    },
    "hdfs-site.xml": {
        # The first of its name nodes is never started, so that clients must pass it by.
        "dfs.nameservices": "secured",
        "dfs.ha.namenodes.secured": "down,up",
        "dfs.ha.namenode.id": "up",
        "dfs.namenode.rpc-address.secured.down": "localhost:8021",
        "dfs.namenode.http-address.secured.down": "localhost:9869",
        "dfs.namenode.rpc-address.secured.up": "localhost:8020",
        "dfs.namenode.http-address.secured.up": "localhost:9870",
        "dfs.client.failover.proxy.provider.secured": PROXY,
        "dfs.namenode.shared.edits.dir": f"file://{HOME}/edits",
        "dfs.block.access.token.enable": "true",
        "ignore.secure.ports.for.testing": "true",
        "dfs.web.authentication.kerberos.principal": WEB,
        "dfs.web.authentication.kerberos.keytab": kdc.SERVERS,
        "dfs.namenode.kerberos.internal.spnego.principal": WEB,
        **{f"dfs.{part}.kerberos.principal": PRINCIPAL for part in ("namenode", "datanode")},
        **{f"dfs.{part}.keytab.file": kdc.SERVERS for part in ("namenode", "datanode")},
    },
    "yarn-site.xml": {
        **{f"yarn.{part}.principal": PRINCIPAL for part in ("resourcemanager", "nodemanager")},
        **{f"yarn.{part}.keytab": kdc.SERVERS for part in ("resourcemanager", "nodemanager")},
        "yarn.nodemanager.env-whitelist": "JAVA_HOME,PATH,KRB5_CONFIG,HADOOP_CONF_DIR",
    },
}
SET_UP = """\
kinit -kt {keytab} {principal}
hadoop haadmin -transitionToActive --forceactive up
hadoop fs -mkdir -p /tmp
hadoop fs -chmod 1777 /tmp
"""


def start() -> None:
    kdc.start()
    (HOME / "edits").mkdir(exist_ok=True)
    (HOME / "cookie-secret").write_text(kdc.PASSWORD)
    env = kdc.ENV | {"HADOOP_CONF_DIR": str(HOME / "conf")}
    hadoop.start_as(PROCESSES, SETTINGS, kdc.JAVA_OPTIONS, env)
    script = SET_UP.format(keytab=kdc.SERVERS, principal=PRINCIPAL)
    env |= {"KRB5CCNAME": f"FILE:{HOME}/tickets", "PATH": f"{HOME}/bin:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], env=env, check=True)
