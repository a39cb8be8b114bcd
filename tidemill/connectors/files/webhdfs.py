"""Find an HDFS URL's active name node, and log in to it if it asks."""

import getpass
import os
import re
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from xml.etree import ElementTree

from tidemill import kerberos
from tidemill.model.errors import InputError

WEBHDFS_PORT = 9870
CONF_DIR = "HADOOP_CONF_DIR"
PROBE_S = 10


def hdfs(url: str) -> tuple[Any, str]:
    """Return the URL's fsspec file system and its path there."""
    scheme, _, rest = url.partition("://")
    address, _, path = rest.partition("/")
    if scheme not in ("hdfs", "webhdfs", "swebhdfs") or not urlsplit(f"//{address}").hostname:
        raise InputError("a snapshot is a folder, hdfs://HOST/PATH or mysql://USER@HOST/DATABASE")
    try:
        return _file_system(scheme, address, os.getpid()), f"/{path}"
    except ImportError:
        raise InputError(
            "HDFS needs fsspec: run pip install '.[hdfs]' in Tidemill's folder"
        ) from None


def without_tokens(error: Exception) -> str:
    """An error may quote a data node's URL, whose token is as good as a password."""
    return re.sub(r"delegation=[^&\s]*", "delegation=***", str(error))


@cache
def _file_system(scheme: str, address: str, process: int) -> Any:
    """Each process has its own, since a fork must not share its connections."""
    import fsspec
    import requests

    problems = []
    for host, port, is_tls in _name_nodes(scheme, address):
        where = {"host": host, "port": port, "use_https": is_tls, "skip_instance_cache": True}
        is_told = fsspec.config.conf.get("webhdfs", {}).get("kerberos")
        user = None if is_told else os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        system = fsspec.filesystem("webhdfs", user=user, **where)
        try:
            answer = _probe(system)
            if answer.status_code == 401 and "Negotiate" in answer.headers.get(
                "WWW-Authenticate", ""
            ):
                system = fsspec.filesystem("webhdfs", **where)
                system.session.auth = _negotiate
                answer = _probe(system)
        except requests.exceptions.SSLError:
            problems.append(
                f"{host}:{port} has a certificate that REQUESTS_CA_BUNDLE does not trust"
            )
        except OSError:
            problems.append(f"{host}:{port} does not answer")
        else:
            if "StandbyException" not in answer.text:
                return system
            problems.append(f"{host}:{port} is on standby")
    raise InputError(f"cannot reach the WebHDFS of {address}: {'; '.join(problems)}")


def _name_nodes(scheme: str, address: str) -> list[tuple[str, int, bool]]:
    """Return each host and port, and if it has TLS. An address may be that of a name service."""
    settings, given = _settings(), urlsplit(f"//{address}")
    is_tls = scheme == "swebhdfs" or settings.get("dfs.http.policy") == "HTTPS_ONLY"
    key = "dfs.namenode.https-address" if is_tls else "dfs.namenode.http-address"
    ids = [id.strip() for id in settings.get(f"dfs.ha.namenodes.{address}", "").split(",")]
    names = (f"{key}.{address}.{id}".rstrip(".") for id in ids)
    listed = (urlsplit(f"//{settings[name]}") for name in names if name in settings)
    if found := [(each.hostname or "", each.port or WEBHDFS_PORT, is_tls) for each in listed]:
        return found
    # The port of an hdfs:// URL is for Hadoop's own calls.
    port = WEBHDFS_PORT if scheme == "hdfs" else given.port or WEBHDFS_PORT
    return [(given.hostname or "", port, scheme == "swebhdfs")]


def _settings() -> dict[str, str]:
    file = Path(os.environ.get(CONF_DIR, "/etc/hadoop/conf"), "hdfs-site.xml")
    try:
        found = ElementTree.parse(file).iter("property") if file.is_file() else ()
        return {p.findtext("name", "").strip(): p.findtext("value", "").strip() for p in found}
    except (OSError, ElementTree.ParseError) as error:
        raise InputError(f"{file}: {error}") from None


def _probe(system: Any) -> Any:
    query = system.pars | {"op": "GETFILESTATUS"}
    return system.session.get(f"{system.url}/", params=query, timeout=PROBE_S)


def _negotiate(request: Any) -> Any:
    """A data node needs no ticket, since the name node has put a token in its URL."""
    if "delegation=" not in (url := urlsplit(request.url)).query:
        request.headers["Authorization"] = kerberos.negotiate("HTTP", url.hostname)
    return request
