"""Sign a job's stored files, so that a right to write to the store is no right to run code."""

import hmac
import os
from collections.abc import Collection

from tidemill.model.errors import SignatureError, TidemillError
from tidemill.model.records import pack

VARIABLE = "TIDEMILL_SIGNING_KEY"
SHORTEST = 16


def keys() -> list[bytes]:
    """The first signs, and any verifies, so that a key can be replaced while workers run."""
    found = [key.strip().encode() for key in os.environ.get(VARIABLE, "").split(",") if key.strip()]
    if any(len(key) < SHORTEST for key in found):
        raise TidemillError(f"{VARIABLE} is too short: make one with `openssl rand -hex 32`")
    return found


def sign(job: str, data: bytes) -> bytes:
    """Return nothing if there is no key."""
    return b"".join(_signature(key, job, data) for key in keys()[:1])


def verify(job: str, id: str, data: bytes, signatures: Collection[bytes]) -> None:
    ours = [_signature(key, job, data) for key in keys()]
    if ours and not any(hmac.compare_digest(a, b) for a in ours for b in signatures):
        cause = "was altered, or signed with another key" if signatures else "is not signed"
        raise SignatureError(
            f"version {id} of the job {cause}, so it is not run: `tidemill publish` the right "
            f"files, with this machine's {VARIABLE}"
        )


def _signature(key: bytes, job: str, data: bytes) -> bytes:
    """With the job's name, or one job's files could be passed off as another's."""
    return hmac.digest(key, pack(job) + data, "sha256")
