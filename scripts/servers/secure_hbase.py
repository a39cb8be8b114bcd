"""HBase with Kerberos and ACLs. One gateway speaks SASL, and one HTTPS with SPNEGO.

`tidemill` and `brief` may do anything in the namespace `tidemill`, and `reader` may read it.
"""

from pathlib import Path

from . import certificates, hbase, kdc
from .java import LOG4J2, java, write_site
from .process import HOST, Process

MASTER = Process("secure-hbase", "master", 17000)
SASL = Process("secure-hbase", "sasl", 9190)
HTTPS = Process("secure-hbase", "https", 9191)
PROCESSES = (MASTER, SASL, HTTPS)

PRINCIPAL = f"hbase/localhost@{kdc.REALM}"
ACCESS = "org.apache.hadoop.hbase.security.access.AccessController"
GRANTS = """\
namespace tidemill
grant tidemill tidemill RWC
grant tidemill brief RWC
grant tidemill reader R
"""
SECURED = {
    "hadoop.security.authentication": "kerberos",
    "hbase.security.authentication": "kerberos",
    "hbase.security.authorization": "true",
    "hbase.coprocessor.master.classes": ACCESS,
    "hbase.coprocessor.region.classes": ACCESS,
    "hbase.coprocessor.regionserver.classes": ACCESS,
    # A gateway acts for whoever has called it.
    "hadoop.proxyuser.hbase.hosts": "*",
    "hadoop.proxyuser.hbase.users": "*",
    "hbase.master.port": MASTER.port,
    "hbase.regionserver.port": 17020,
    "hbase.zookeeper.property.clientPort": 2281,
    **{
        f"hbase.{part}.kerberos.principal": PRINCIPAL
        for part in ("master", "regionserver", "thrift")
    },
    **{f"hbase.{part}.keytab.file": kdc.SERVERS for part in ("master", "regionserver", "thrift")},
    "hbase.client.keytab.principal": PRINCIPAL,
    "hbase.client.keytab.file": kdc.SERVERS,
}
GATEWAYS = {
    SASL: {"hbase.thrift.security.qop": "privacy"},
    HTTPS: {
        "hbase.regionserver.thrift.http": "true",
        "hbase.thrift.support.proxyuser": "true",
        "hbase.thrift.spnego.principal": f"HTTP/localhost@{kdc.REALM}",
        "hbase.thrift.spnego.keytab.file": kdc.SERVERS,
        "hbase.thrift.ssl.enabled": "true",
        "hbase.thrift.ssl.keystore.store": certificates.FOLDER / "server.p12",
        "hbase.thrift.ssl.keystore.type": "pkcs12",
        "hbase.thrift.ssl.keystore.password": certificates.PASSWORD,
    },
}


def start() -> None:
    kdc.start()
    certificates.make()
    home = MASTER.folder
    _configure(home, {})
    main = "org.apache.hadoop.hbase.master.HMaster"
    MASTER.start(java(home, hbase.jars(), "2g", *kdc.JAVA_OPTIONS, main, "start"))
    for gateway, more in GATEWAYS.items():
        _configure(conf := home / str(gateway.port), more)
        main, address = "org.apache.hadoop.hbase.thrift.ThriftServer", ("-b", HOST, "-p")
        options = *kdc.JAVA_OPTIONS, main, *address, str(gateway.port)
        gateway.start(java(conf, hbase.jars(), "1g", *options))
    MASTER.wait_until(lambda: "CreateTableProcedure table=hbase:acl in" in MASTER.log.read_text())
    if not (granted := home / "granted").exists():
        command = hbase.admin_command(home, *kdc.JAVA_OPTIONS)  # as HBase's superuser
        MASTER.prepare(command, GRANTS)
        granted.touch()


def _configure(folder: Path, more: dict[str, object]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "log4j2.properties").write_text(LOG4J2)
    settings = hbase.settings(MASTER.folder) | SECURED | more
    for name in "hbase-site.xml", "core-site.xml":
        write_site(folder / name, settings)
