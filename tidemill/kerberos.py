"""Log in by Kerberos, and prove that to a server. The credentials are named by the environment.

MIT's library does the rest: given a keytab, it gets a new ticket whenever the last is running out.
"""

import atexit
import base64
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tidemill.model.errors import LoginError

KEYTAB, CACHE, CONFIG, PRINCIPAL = (
    "KRB5_CLIENT_KTNAME",
    "KRB5CCNAME",
    "KRB5_CONFIG",
    "TIDEMILL_PRINCIPAL",
)
OURS = "tidemill-tickets"
"""Names the cache for a keytab's tickets, which a process shares with those that it starts."""
PASSING = "Cannot contact any KDC", "Ticket expired", "has expired"
"""These may mend themselves, as when a KDC comes back or someone runs `kinit`."""
REMEDIES = {
    "Preauthentication failed": "the keytab's key is not the KDC's: export it again",
    "Keytab contains no suitable keys": "the keytab lacks this principal: see `klist -k`",
    "Client '": "the KDC has no such principal",
    "Server ": "the host's name must be as in its principal, and `service` its first part",
    "Clock skew": "set this machine's clock",
    "No Kerberos credentials": "run `kinit`, or give a keytab that has this principal",
    "Can't find client principal": "the keytab or the ticket cache lacks this principal",
    "expired": "run `kinit`, or give a keytab",
}

_logging_in = threading.Lock()


def configure(keytab: str | None, principal: str | None, config: str | None) -> None:
    """Set the credentials of this process, and so of the processes that it starts.

    Their files are read only at a login, so `check` passes on a machine that lacks them.
    """
    for name, path in (KEYTAB, keytab), (CONFIG, config):
        if path:
            os.environ[name] = str(Path(path).expanduser().resolve())
    if principal:
        os.environ[PRINCIPAL] = principal


@cache
def private_folder() -> Path:
    """Only this user can read it, and it goes with this process."""
    folder = Path(tempfile.mkdtemp(prefix="tidemill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def log_in() -> Any:
    """Return the credentials, with a ticket that is good now."""
    with explaining(), _logging_in:
        gssapi = _gssapi()
        config = os.environ.get(CONFIG, "")
        if config and not any(os.access(path, os.R_OK) for path in config.split(":")):
            raise LoginError(f"Kerberos: cannot read {config}")
        if keytab := os.environ.get(KEYTAB):
            if not os.access(path := keytab.removeprefix("FILE:"), os.R_OK):
                raise LoginError(f"Kerberos: cannot read {path}")
            if OURS not in os.environ.get(CACHE, ""):  # the user's own ticket would win over it
                os.environ[CACHE] = f"FILE:{private_folder()}/{OURS}"
        principal = os.environ.get(PRINCIPAL)
        name = principal and gssapi.Name(principal, gssapi.NameType.kerberos_principal)
        mechanisms = [gssapi.MechType.kerberos]
        credentials = gssapi.Credentials(name=name or None, usage="initiate", mechs=mechanisms)
        credentials.inquire()  # which is what gets the ticket
        return credentials


def context(service: str, host: str, is_mutual: bool) -> Any:
    """Begin a GSSAPI exchange with a server."""
    gssapi = _gssapi()
    flags, wanted = gssapi.RequirementFlag, ["integrity", "confidentiality"]
    wanted += ["mutual_authentication"] * is_mutual
    return gssapi.SecurityContext(
        name=gssapi.Name(f"{service}@{host}", gssapi.NameType.hostbased_service),
        creds=log_in(),
        flags=[flags[name] for name in wanted],
        usage="initiate",
    )


def negotiate(service: str, host: str) -> str:
    """Return an HTTP Authorization header, which is good for one request."""
    with explaining():
        token = context(service, host, is_mutual=False).step()
    return f"Negotiate {base64.b64encode(token).decode()}"


@contextmanager
def explaining() -> Iterator[None]:
    """Turn the library's error into one line, with its remedy."""
    try:
        yield
    except _gssapi().exceptions.GSSError as error:
        # The minor code says more, unless there is none.
        parts = (part.strip(" ,") for part in re.split(r"M(?:aj|in)or \(\d+\): ", str(error)))
        cause = [part for part in parts if part != "Success"][-1]
        remedy = next((f": {text}" for start, text in REMEDIES.items() if start in cause), "")
        who = f" as {principal}" if (principal := os.environ.get(PRINCIPAL)) else ""
        may_pass = any(text in str(error) for text in PASSING)
        raise LoginError(f"Kerberos failed{who} ({cause}){remedy}", may_pass) from None


def _gssapi() -> Any:
    try:
        import gssapi
    except ImportError:
        raise LoginError(
            "Kerberos needs gssapi: install libkrb5-dev, and run pip install '.[kerberos]' in "
            "Tidemill's folder"
        ) from None
    return gssapi
