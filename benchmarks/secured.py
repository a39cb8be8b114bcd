"""What Kerberos costs. It needs `scripts/services start hbase secure-hbase`."""

import uuid
from collections.abc import Iterator
from functools import partial

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, cost, medians
from scripts.servers import certificates, kdc
from tests.support.helpers import CATALOG, TIDEMILL, wrong
from tidemill import kerberos

STORES = {
    "plain": "hbase://127.0.0.1:9090/{}",
    "SASL with privacy": "hbase://localhost:9190/tidemill:{}?auth=kerberos",
    "HTTPS with SPNEGO": "hbase://localhost:9191/tidemill:{}?auth=kerberos&transport=https&ca="
    f"{certificates.FOLDER}/ca.pem",
}


def secured(bench: Bench) -> Iterator[Result]:
    kerberos.configure(str(kdc.HOME / "tidemill.keytab"), None, kdc.ENV["KRB5_CONFIG"])

    def dump_and_stream(url: str) -> tuple[Cost]:
        site = CATALOG, "--store", (store := url.format(f"b{uuid.uuid4().hex[:10]}")), "--input"
        dumped = cost(*TIDEMILL, "full", *site, bench.history.snapshot)
        streamed = cost(*TIDEMILL, "stream", *site, bench.changes, "--until-idle")
        assert not wrong(store, bench.history.after)
        return (dumped.then(streamed),)

    found = medians(bench.runs, {name: partial(dump_and_stream, STORES[name]) for name in STORES})
    [plain] = found.pop("plain")
    for name, [ours] in found.items():
        yield Result(f"a dump and a stream by {name} / unsecured", ours.seconds, plain.seconds)
