"""One node of OpenSearch, from conda-forge, with no security."""

import os
import shutil
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

from .process import HOST, Process, conda_package

VERSION = "3.5.0"
SERVER = Process("opensearch", "node", 9200)
PROCESSES = (SERVER,)
DATA = SERVER.folder / "data"
SETTINGS = {
    "network.host": HOST,
    "http.port": SERVER.port,
    "discovery.type": "single-node",
    "cluster.routing.allocation.disk.threshold_enabled": "false",
}


def start() -> None:
    installed = conda_package("opensearch", VERSION)
    is_root = os.geteuid() == 0  # as which it refuses to run
    if not DATA.exists():
        DATA.unlink(missing_ok=True)
        DATA.symlink_to(tempfile.mkdtemp(prefix="tidemill-opensearch-"))
        _lay_out(installed, DATA.resolve(), is_root)
    home = DATA.resolve()
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] * is_root
    env = {"OPENSEARCH_JAVA_HOME": str(home / "conda/lib/jvm"), "HOME": str(home)}
    env["OPENSEARCH_JAVA_OPTS"] = "-Xms768m -Xmx768m -Djava.net.preferIPv4Stack=true"
    settings = (f"-E{name}={value}" for name, value in SETTINGS.items())
    program = home / "conda/libexec/opensearch/bin/opensearch"
    SERVER.start(["env", "-C", home, *user, program, *settings], env)
    SERVER.wait_until(_is_ready)


def remove_data() -> None:
    shutil.rmtree(DATA.resolve(), ignore_errors=True)


def _lay_out(installed: Path, home: Path, is_root: bool) -> None:
    """It writes beside its program, and the cache may be out of another user's reach."""
    shutil.copytree(installed, home / "conda", symlinks=True)
    program = home / "conda/libexec/opensearch"
    for name in "logs", "plugins", "data":
        (program / name).mkdir(exist_ok=True)
    for path in (home, *program.rglob("*"), program) if is_root else ():
        os.chown(path, 65534, -1, follow_symlinks=False)


def _is_ready() -> bool:
    url = f"http://{HOST}:{SERVER.port}/_cluster/health?wait_for_status=yellow&timeout=1s"
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
