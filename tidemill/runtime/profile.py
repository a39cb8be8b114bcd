"""A profile, opened: the store and the container that it describes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tidemill import kerberos, plugins
from tidemill.jobfile.document import Document
from tidemill.model.errors import JobError, TidemillError, unknown
from tidemill.model.job import Job
from tidemill.model.settings import Conf, expand
from tidemill.runtime.container import Container
from tidemill.stores import Store, open_store


class Profile:
    """Reads `--conf`, reports its mistakes, and opens the store and the containers that it
    describes.
    """

    def __init__(self, job: Job | Path, profile: str | None = None) -> None:
        self._path = (job.place or job.path) if isinstance(job, Job) else job.resolve()
        self.file = _find(profile, self._path) if profile else None
        self._document = Document(self.file) if self.file else None
        self.conf = Conf()
        if document := self._document:
            conf = document.validate(Conf, document.data or {})
            known = [*Conf.model_fields, *plugins.installed("container")]
            sections = {}
            for name in document.data if isinstance(document.data, dict) else ():
                if name not in known and (found := _connector_section(document, name, known)):
                    sections[name] = found
            for name in document.section("streams").keys() & document.section("dumps").keys():
                document.report(("dumps", name), "a stream has this name too", at_key=True)
            document.raise_problems()
            assert conf
            self.conf = conf
            self.tune(connectors=sections)
            kerberos.configure(**expand(dict(conf.kerberos)))

    def tune(self, **options: Any) -> None:
        worker = self.conf.worker.model_copy(update=options)
        self.conf = self.conf.model_copy(update={"worker": worker})

    def location(self, given: str | None = None) -> str:
        # A rollback unpacks a version inside the default store's own folder.
        within = (folder for folder in self._path.parents if folder.name == ".tidemill")
        return (
            given or expand(self.conf.store) or str(next(within, self._path.parent / ".tidemill"))
        )

    def store(self, location: str | None = None) -> Store:
        store = open_store(self.location(location))
        store.probe()
        return store

    def container(self, name: str) -> Container:
        kind: type[Container] = plugins.load("container", name)
        if not self._document:
            return kind(dict(kind.Params()))
        section = (self.conf.model_extra or {}).get(name) or {}
        params = self._document.validate(kind.Params, section, (name,))
        self._document.raise_problems()
        assert params is not None
        return kind(dict(params))


def _connector_section(document: Document, name: str, others: list[str]) -> dict[str, Any]:
    """Check a section against the `Params` of the source and the sink that have its name."""
    kinds = [kind for kind in ("source", "sink") if name in plugins.installed(kind)]
    with suppress(TidemillError):  # this machine lacks its extra, and may never need it
        if not (models := {plugins.load(kind, name).Params for kind in kinds} - {None}):
            known = {*others, *plugins.installed("source"), *plugins.installed("sink")} - {name}
            document.report((name,), unknown("section", name, known), at_key=True)
        for model in models:
            document.validate(model, document.data[name], (name,))
    return document.section(name)


def _find(name: str, job: Path) -> Path:
    """A name means conf/NAME.yaml: here, beside the job, or in a folder above the job."""
    if Path(name).is_file():
        return Path(name)
    folders = [Path("conf"), *(folder / "conf" for folder in job.parents)]
    profiles = {path.stem: path for folder in folders[::-1] for path in folder.glob("*.yaml")}
    if name not in profiles:
        raise JobError(unknown("profile", name, profiles))
    return profiles[name]
