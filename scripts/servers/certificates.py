"""TLS for the servers. `ca.pem` signs `server.pem`, for localhost. `other.pem` signs nothing."""

import subprocess
from pathlib import Path

from .process import STATE

FOLDER = STATE / "certificates"
PASSWORD = "not-a-secret"


def make() -> Path:
    if not (FOLDER / "server.p12").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        for name in "ca", "other":
            _request(name, name, "-addext", "keyUsage=keyCertSign")
        signed = "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
        _request("server", "localhost", *signed, "-addext", "subjectAltName=DNS:localhost")
        both = "-in", "server.pem", "-inkey", "server.key", "-passout", f"pass:{PASSWORD}"
        _openssl("pkcs12", "-export", *both, "-out", "server.p12")
    return FOLDER


def _request(file: str, name: str, *options: str) -> None:
    new = "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "3650", "-subj", f"/CN={name}"
    _openssl(*new, *options, "-keyout", f"{file}.key", "-out", f"{file}.pem")


def _openssl(*arguments: str) -> None:
    subprocess.run(["openssl", *arguments], cwd=FOLDER, check=True, capture_output=True)
