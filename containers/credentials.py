"""Hadoop's file of credentials, in which YARN hands a job's tokens and secrets to its tasks.

A Thrift gateway takes no delegation token, so a task must be able to log in by itself.
"""

import io
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tidemill import kerberos

HEADER = b"HDTS\0"
"""With the version whose parts are Hadoop's Writables."""
FOR_TASKS = "HADOOP_TOKEN_FILE_LOCATION"
PREFIX = "tidemill."
TOKEN_PARTS = 5


def write() -> Path:
    """Return a private file with this process's keytab, or else its ticket, for a job to carry."""
    login, folder = kerberos.log_in(), kerberos.private_folder()
    secrets = {kerberos.PRINCIPAL: str(login.name).encode()}
    if keytab := os.environ.get(kerberos.KEYTAB):
        secrets[kerberos.KEYTAB] = Path(keytab.removeprefix("FILE:")).read_bytes()
    else:
        login.store({"ccache": f"FILE:{folder}/shipped"}, usage="initiate", overwrite=True)
        secrets[kerberos.CACHE] = (folder / "shipped").read_bytes()
    (file := folder / "credentials").write_bytes(encode(secrets))
    return file


def adopt() -> None:
    """In a task: log in from now on with what the job has carried, if anything."""
    if not (location := os.environ.get(FOR_TASKS)):
        return
    if not (secrets := decode(Path(location).read_bytes())):
        return
    # In the container's own folder, which YARN removes even if it has killed the task.
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    os.environ[kerberos.PRINCIPAL] = secrets.pop(kerberos.PRINCIPAL).decode()
    os.environ[kerberos.CACHE] = f"FILE:{folder}/{kerberos.OURS}"
    for variable in secrets.keys() & {kerberos.KEYTAB, kerberos.CACHE}:
        (folder / variable).write_bytes(secrets[variable])
        os.environ[variable] = f"FILE:{folder / variable}"


def encode(secrets: Mapping[str, bytes]) -> bytes:
    parts = (
        part for name, secret in secrets.items() for part in ((PREFIX + name).encode(), secret)
    )
    counts = _number(0) + _number(len(secrets))  # of tokens, and of secrets
    return HEADER + counts + b"".join(_number(len(part)) + part for part in parts)


def decode(data: bytes) -> dict[str, bytes]:
    """Return our own secrets."""
    file = io.BytesIO(data)
    if file.read(len(HEADER)) != HEADER:
        return {}

    def number() -> int:
        [first] = file.read(1)
        return first if first < 0x80 else int.from_bytes(file.read(0x90 - first))

    for _ in range(TOKEN_PARTS * number()):
        file.read(number())
    pairs = [(file.read(number()).decode(), file.read(number())) for _ in range(number())]
    return {name.removeprefix(PREFIX): secret for name, secret in pairs if name.startswith(PREFIX)}


def _number(value: int) -> bytes:
    """Hadoop's VInt: a small one is one byte, and before any other a byte says how long it is."""
    size = (value.bit_length() + 7) // 8
    return bytes([value]) if value < 0x80 else bytes([0x90 - size]) + value.to_bytes(size)
