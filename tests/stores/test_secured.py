"""HBase with Kerberos and ACLs, and its secured neighbours."""

import json
import os
import re
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, closing

import pytest

from scripts.servers import certificates, hadoop, kdc, secure_hadoop, secure_hbase
from scripts.servers.hbase import admin_command
from tests.support.helpers import (
    CATALOG,
    ROOT,
    append,
    catalog_with,
    copying,
    eventually,
    run,
    running,
    services,
)
from tests.support.shop import Event, History
from tests.support.upstream import MYSQL_8, Database, Postgres, Topic
from tidemill import open_store

pytestmark = pytest.mark.services
CA, OTHER_CA = (certificates.FOLDER / f"{name}.pem" for name in ("ca", "other"))
URLS = {
    "sasl": "hbase://localhost:9190/tidemill:{}?auth=kerberos",
    "https": f"hbase://localhost:9191/tidemill:{{}}?auth=kerberos&transport=https&ca={CA}",
}


def fresh(transport="sasl"):
    return URLS[transport].format(f"t{uuid.uuid4().hex[:8]}")


def profile(folder, user="tidemill", **kerberos):
    known = {"keytab": str(kdc.HOME / f"{user}.keytab"), "config": kdc.ENV["KRB5_CONFIG"]}
    (file := folder / f"{uuid.uuid4().hex}.yaml").write_text(
        json.dumps({"kerberos": known | kerberos})
    )
    return "--conf", file


def is_right(expected, *where):
    lines = run("export", CATALOG, "catalog", *where).stdout.splitlines()
    rows = json.loads(json.dumps(list(expected.values()), default=str))
    return {row["id"]: row for row in map(json.loads, lines)} == {row["id"]: row for row in rows}


def test_the_catalog_is_right_by_both_transports_across_a_tickets_expiry(tmp_path):
    history, brief = History(tmp_path, 300, 600), profile(tmp_path, "brief")
    changes = list(map(Event.debezium, history.events))
    sasl, https = (("--store", fresh(each), *brief) for each in URLS)
    for where in sasl, https:
        run("full", CATALOG, "--input", history.snapshot, *where)
    append(log := tmp_path / "log", changes[:300])
    with (
        running("stream", CATALOG, "--input", log, *sasl) as first,
        running("stream", CATALOG, "--input", log, *https) as second,
    ):
        time.sleep(32)  # a ticket lasts 20 s, and a server allows for 5 s more
        append(log, changes[300:])
        for where in sasl, https:
            eventually(lambda: is_right(history.after, *where), 30)  # noqa: B023
        assert first.poll() is second.poll() is None


@pytest.mark.slow
def test_a_new_connection_logs_in_again(tmp_path):
    script = f"""if True:
        import time
        from tidemill import kerberos, open_store
        kerberos.configure("{kdc.HOME}/brief.keytab", None, "{kdc.ENV["KRB5_CONFIG"]}")
        for pause in 27, 0:
            with open_store("{fresh()}") as store:
                store.probe()
            time.sleep(pause)
    """
    subprocess.run([ROOT / ".venv/bin/python", "-c", script], check=True, timeout=90)


def test_each_wrong_credential_has_a_cause_in_one_line(tmp_path):
    entry = "addent -password -p {}@TIDEMILL.TEST -k 2 -e aes256-cts-hmac-sha1-96\nwrong\nwkt {}\n"
    for user in "tidemill", "nobody":
        subprocess.run(
            ["ktutil"],
            input=entry.format(user, tmp_path / user),
            text=True,
            capture_output=True,
            env=os.environ | kdc.ENV,
        )
    https, ours = fresh("https"), profile(tmp_path)
    cases = [
        (fresh(), profile(tmp_path, principal="reader"), "lacks this principal|has this principal"),
        (fresh(), profile(tmp_path, keytab=str(tmp_path / "tidemill")), "export it again"),
        (https, profile(tmp_path, keytab=str(tmp_path / "nobody")), "no such principal"),
        (fresh(), profile(tmp_path, keytab="nowhere"), "cannot read"),
        (fresh() + "&service=hbaze", ours, "`service` its first part"),
        (https.replace(str(CA), str(OTHER_CA)), ours, "certificate is not trusted"),
        (https.replace("localhost", "127.0.0.1"), ours, "IP address mismatch"),
        (https.replace("auth=kerberos&", ""), ours, "asks for `auth=kerberos`"),
        (fresh().replace("auth=kerberos", "timeout_s=1"), ours, "`transport` and `auth`"),
        (fresh(), profile(tmp_path, "reader"), "reader.* lacks the right C on the namespace"),
        (fresh().replace("tidemill:", "elsewhere:"), ours, "no namespace elsewhere|right C"),
    ]
    for store, conf, cause in cases:
        command = "full", CATALOG, "--input", CATALOG / "sample/snapshot", "--store", store, *conf
        [line] = run(*command, status=1).stderr.splitlines()
        assert re.search(cause, line), (cause, line)


def test_a_keytab_wins_over_a_ticket_and_one_that_has_expired_is_named(tmp_path):
    env = os.environ | kdc.ENV | {"KRB5CCNAME": f"FILE:{tmp_path}/tickets"}
    subprocess.run(["kinit", "-l", "2s", "-kt", kdc.HOME / "reader.keytab", "reader"], env=env)
    time.sleep(3)
    command = "doctor", CATALOG, "--store", fresh()
    assert "expired): run `kinit`" in run(*command, env=env, status=1).stdout
    run(*command, env=env | {"KRB5_CLIENT_KTNAME": str(kdc.HOME / "tidemill.keytab")})


def test_ddl_makes_split_tables_and_an_acl_names_the_right(tmp_path):
    job, store = (
        catalog_with(tmp_path, "row_per: item", "row_per: item\n    salt: 3"),
        fresh("https"),
    )
    (source := tmp_path / "CreateTables.java").write_text(
        run("ddl", job, "--java", "--store", store).stdout
    )
    command = admin_command(secure_hbase.MASTER.folder, *kdc.JAVA_OPTIONS, source=source)
    made = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"_(\S+) has (\d+) region", made) == [
        *[("catalog", "3"), ("catalog.state", "6"), ("catalog.sets", "4"), ("tidemill.owners", "1")]
    ]
    dump = "full", job, "--input", CATALOG / "sample/snapshot", "--store", store
    run(*dump, "--conf", "secure")
    assert "FAIL" not in run("doctor", job, "--store", store, "--conf", "secure").stdout
    run("get", job, "catalog", 1, "--store", store, *profile(tmp_path, "reader"))
    for user, right in ("reader", "R?W"), ("stranger", "R"):
        refusal = run(*dump, *profile(tmp_path, user), status=1).stderr
        assert re.search(rf"{user}\S* lacks the right {right} on the table tidemill:t", refusal)


def test_calls_move_on_from_a_gateway_that_is_down(hbase):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{unused.getsockname()[1]}"
        with open_store(both := hbase.replace("//", f"//{down},") + "?retry_s=0") as store:
            tickets = [store.ticket("t") for _ in range(4)]
        assert tickets == sorted(set(tickets))
        found = run("doctor", CATALOG, "--store", both, status=1).stdout
    assert f"FAIL  gateway {down}: cannot connect" in found
    assert found.count("FAIL") == 1


@pytest.mark.parametrize("kind", ["kafka", "mysql", "postgresql"])
def test_a_certificate_is_checked(kind, tmp_path, embedded):
    top = "versions: lsn" * (kind == "postgresql")
    job, option = (
        copying(tmp_path, "{id: int}", top=top),
        {"mysql": "ssl_ca"}.get(kind, "sslrootcert"),
    )

    by_name = {"ssl_verify_identity": True} if kind == "mysql" else {"sslmode": "verify-full"}

    def doctor(url, ca, status, **more):
        section = {option: str(ca)} | more
        if kind == "kafka":
            section = {"security.protocol": "SSL", "ssl.ca.location": str(ca)}
        (conf := tmp_path / "tls.yaml").write_text(json.dumps({kind: section}))
        where = "--store", embedded, "--conf", conf
        return run("doctor", job, "--input", url, *where, status=status).stdout

    with ExitStack() as stack:
        if kind == "kafka":
            url = Topic(1).url.replace("9092", "9095")
        else:
            db = stack.enter_context(closing(Database(MYSQL_8) if kind == "mysql" else Postgres()))
            db("create table t (id int primary key)")
            url = db.url
        named = url.replace("127.0.0.1", "localhost")
        doctor(named, CA, 0, **by_name)
        refusal = re.compile("certificate verify failed|does not match host name")
        assert refusal.search(doctor(named, OTHER_CA, 1))
        assert refusal.search(doctor(url, CA, 1, **by_name))


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("by", ["keytab", "ticket"])
def test_a_dump_on_secured_yarn(by, tmp_path):
    history, store, env = History(tmp_path, 300, 1), fresh(), os.environ | kdc.ENV
    conf = ROOT / "conf" / "secure.yaml"
    if by == "ticket":
        env["KRB5CCNAME"] = f"FILE:{tmp_path}/tickets"
        subprocess.run(
            ["kinit", "-kt", kdc.HOME / "tidemill.keytab", "tidemill"], env=env, check=True
        )
        text, conf = conf.read_text(), tmp_path / "ticket.yaml"
        conf.write_text(re.sub(r"  keytab: .*\n", "", text))
    had_plain = bool(hadoop.NAME_NODE.pid)
    services("stop", "hadoop")  # which has the same ports
    try:
        services("start", "secure-hadoop")
        where = "--store", store, "--conf", conf
        done = run("full", CATALOG, "--input", history.snapshot, "--on", "hadoop", *where, env=env)
        assert "running on YARN" in done.stderr
        assert is_right(history.before, "--store", store, "--conf", "secure")
        key = (kdc.HOME / "tidemill.keytab").read_bytes()[-24:-4]
        logs = [path for path in (secure_hadoop.HOME / "logs").rglob("*") if path.is_file()]
        assert logs and not any(key in path.read_bytes() for path in logs)
    finally:
        services("stop", "secure-hadoop")
        if had_plain:
            services("start", "hadoop")
