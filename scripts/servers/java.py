"""Class paths from Maven artifacts, and what the Java servers share."""

import hashlib
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from .process import CACHE

COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
OPENED = (
    "java.io",
    "java.lang",
    "java.lang.reflect",
    "java.net",
    "java.nio",
    "java.util",
    "java.util.concurrent",
    "java.util.concurrent.atomic",
    "jdk.internal.misc",
    "jdk.internal.ref",
    "sun.nio.ch",
)
FLAGS = (
    "-Djava.net.preferIPv4Stack=true",
    "-XX:+UseSerialGC",  # several servers share few cores
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED),
)
LOG4J = """\
log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.target=System.err
log4j.appender.out.layout=org.apache.log4j.PatternLayout
log4j.appender.out.layout.ConversionPattern=%d{ISO8601} %p %c{2}: %m%n
"""
LOG4J2 = """\
rootLogger.level = info
rootLogger.appenderRef.out.ref = out
appender.out.type = Console
appender.out.name = out
appender.out.target = SYSTEM_ERR
appender.out.layout.type = PatternLayout
appender.out.layout.pattern = %d %p %c{1}: %m%n
"""


def resolve(name: str, *artifacts: str, without: tuple[str, ...] = ()) -> Path:
    """Return a cached folder with each `group:artifact:version[:classifier]` and all it needs."""
    exclusions = "".join(f"<exclusion>{_coordinates(each)}</exclusion>" for each in without)
    dependencies = "".join(
        f"<dependency>{_coordinates(each)}<exclusions>{exclusions}</exclusions></dependency>"
        for each in artifacts
    )
    folder = CACHE / "jars" / f"{name}-{hashlib.sha256(dependencies.encode()).hexdigest()[:12]}"
    if not (folder / "lib").exists():
        if not (shutil.which("mvn") and shutil.which("javac")):
            raise SystemExit(f"{name} needs Java 17 and Maven: apt install default-jdk maven")
        print(f"Fetching {name} into {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{_coordinates(f'tidemill:{name}:1')}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        command = ["mvn", "-B", "-q", COPY, "-DincludeScope=runtime", "-DoutputDirectory=partial"]
        if subprocess.run(command, cwd=folder, stdout=sys.stderr).returncode:
            raise SystemExit(f"Maven could not resolve {name}")
        (folder / "partial").rename(folder / "lib")
    return folder / "lib"


def flags() -> list[str]:
    source = Path(__file__).with_name("Loopback.java")
    folder = CACHE / "jars" / f"loopback-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    if not (agent := folder / "agent.jar").exists():
        subprocess.run(["javac", "-d", folder, source], check=True)
        with zipfile.ZipFile(agent, "w") as jar:
            jar.writestr("META-INF/MANIFEST.MF", "Premain-Class: Loopback\n")
            jar.write(folder / "Loopback.class", "Loopback.class")
    return [*FLAGS, f"-javaagent:{agent}"]


def java(conf: Path | None, jars: Path, heap: str, *arguments: str) -> list[str]:
    class_path = f"{conf}:{jars}/*" if conf else f"{jars}/*"
    return ["java", f"-Xmx{heap}", *flags(), "-cp", class_path, *arguments]


def write_site(path: Path, settings: Mapping[str, object]) -> None:
    """Write settings in the XML that Hadoop and HBase read."""
    properties = "".join(
        f"<property><name>{name}</name><value>{escape(str(value))}</value></property>\n"
        for name, value in settings.items()
    )
    path.write_text(f"<configuration>\n{properties}</configuration>\n")


def _coordinates(artifact: str) -> str:
    parts = zip(
        ("groupId", "artifactId", "version", "classifier"), artifact.split(":"), strict=False
    )
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in parts)
