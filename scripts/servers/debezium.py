"""Debezium's embedded engine, which writes to the `kafka` service. Capture.java says how to ask."""

from pathlib import Path

from . import kafka
from .java import java, resolve
from .process import HOST, Process

ENGINES = Process("debezium", "engines", 8083)
PROCESSES = (ENGINES,)
MODULES = "api", "embedded", "connector-mysql", "connector-postgres"


def start() -> None:
    artifacts = (f"io.debezium:debezium-{name}:3.7.1.Final" for name in MODULES)
    jars = resolve("debezium", *artifacts, "org.slf4j:slf4j-simple:1.7.36")
    program = str(Path(__file__).with_name("Capture.java"))
    ENGINES.start(java(None, jars, "1g", program, str(ENGINES.port), f"{HOST}:{kafka.BROKER.port}"))
