"""Pack Tidemill and a job's Python packages for machines that have only Python itself."""

import compileall
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path, PurePath
from py_compile import PycInvalidationMode

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tidemill import plugins
from tidemill.connectors.files.parts import kind_of
from tidemill.connectors.files.paths import Entry, is_url
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import expand

FOLDER = "tidemill-env"
"""What the engine must unpack it as, and put on PYTHONPATH."""
PYTHON = "python{}.{}".format(*sys.version_info)
OUR_PACKAGES = ("tidemill", "tidemill.executors", "tidemill.containers")
NOT_FOR_TASKS = ("rich", "typer", "time-machine")
STARTUP = """\
import os, site, sys
if sys.version_info[:2] != {version}:
    sys.exit("the job was packed for {python}, but this is " + sys.version)
site.addsitedir(os.path.dirname(os.path.abspath(__file__)))  # reads the .pth files
"""

Contents = dict[str, bytes]


def logs_in(store: str) -> bool:
    return "auth=kerberos" in store


def pack(job: Job, store: str, extras: Iterable[str]) -> Path:
    """Return a zip that is named, and cached, by its content."""
    modules = job.imports - sys.stdlib_module_names - {"tidemill"}
    if entry := plugins.installed("store").get(store.partition("://")[0]):
        modules |= {entry.module.partition(".")[0]} - {"tidemill"}
    extras = [*extras, *["kerberos"] * logs_in(store)]
    owners = metadata.packages_distributions()
    wanted = [Requirement(f"tidemill[{','.join({*extras, *_extras_of_outputs(job)})}]")]
    wanted += [Requirement(name) for module in modules for name in owners.get(module, ())]

    startup = STARTUP.format(version=sys.version_info[:2], python=PYTHON)
    files = {"sitecustomize.py": startup.encode()}
    for distribution in _with_dependencies(wanted):
        files |= _distribution_files(distribution)
    for module in modules - owners.keys():
        files |= _module_files(module)
    return _archive(files)


def extras_for(files: Sequence[Entry]) -> list[str]:
    """Name the extras of Tidemill that a task needs to read these files."""
    remote = ["hdfs" for file in files if is_url(file.path)]
    return [*remote, *{"avro", "parquet"}.intersection(map(_kind, files))]


def _extras_of_outputs(job: Job) -> Iterator[str]:
    yield from ("redis" for table in job.tables.values() if "redis" in table.sinks.values())
    for options in (route.options for route in job.routes.values()):
        with suppress(TidemillError):  # only the nodes may know the URL: then `requires` serves
            url = expand(options.url) if options.url.startswith("${") else options.url
            yield from (plugins.sink_for(url), url.partition("://")[0].partition("+")[0])
        yield from ["avro"] * (options.format == "avro")


def _kind(file: Entry) -> str:
    try:
        return kind_of(file.path)
    except InputError:
        return ""  # a log, which may have any name


def _with_dependencies(wanted: list[Requirement]) -> Iterator[metadata.Distribution]:
    seen: set[tuple[str, str]] = set()
    while wanted:
        requirement = wanted.pop()
        name = canonicalize_name(requirement.name)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue  # the job does without it here, too
        if (name, "") not in seen:
            yield distribution
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                wanted += [
                    need
                    for need in map(Requirement, distribution.requires or ())
                    if (not need.marker or need.marker.evaluate({"extra": extra}))
                    and not (name == "tidemill" and need.name in NOT_FOR_TASKS)
                ]


def _distribution_files(distribution: metadata.Distribution) -> Contents:
    name = canonicalize_name(distribution.name).replace("-", "_")
    editable = '"editable": true' in (distribution.read_text("direct_url.json") or "")
    if distribution.files and not editable and name != "tidemill":
        paths = {str(file): Path(file.locate()) for file in distribution.files}
        return {name: path.read_bytes() for name, path in paths.items() if _wanted(name, path)}
    # Its list of files does not lead to its code.
    info = f"{name}-{distribution.version}.dist-info"
    files = {
        f"{info}/METADATA": f"Name: {name}\nVersion: {distribution.version}\n".encode(),
        f"{info}/entry_points.txt": (distribution.read_text("entry_points.txt") or "").encode(),
    }
    modules = (distribution.read_text("top_level.txt") or name).split()
    for module in OUR_PACKAGES if name == "tidemill" else modules:
        files |= _module_files(module)
    return files


def _module_files(module: str) -> Contents:
    if not (spec := find_spec(module)):
        return {}  # an optional import
    if not spec.submodule_search_locations:
        return {Path(spec.origin).name: Path(spec.origin).read_bytes()} if spec.origin else {}
    paths = {
        str(PurePath(*module.split("."), path.relative_to(folder))): path
        for folder in spec.submodule_search_locations
        for path in Path(folder).rglob("*")
    }
    return {name: path.read_bytes() for name, path in paths.items() if _wanted(name, path)}


def _wanted(name: str, path: Path) -> bool:
    return not name.startswith("..") and path.suffix != ".pyc" and path.is_file()


def _archive(files: Contents) -> Path:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tidemill", "envs")
    if not (archive := cache / f"{digest.hexdigest()[:24]}.zip").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            tree = Path(scratch, FOLDER)
            for name, content in files.items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(content)
            # Nodes unpack it read-only, so each task would otherwise compile what it imports.
            unchecked = PycInvalidationMode.UNCHECKED_HASH
            compileall.compile_dir(tree, ddir=FOLDER, quiet=2, invalidation_mode=unchecked)
            Path(shutil.make_archive(str(tree), "zip", tree)).rename(archive)
    return archive
