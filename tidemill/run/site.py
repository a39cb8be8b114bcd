"""A profile, opened: the store and the container that it describes."""

from pathlib import Path

from tidemill import plugins
from tidemill.errors import JobError, unknown
from tidemill.job.conf import Conf, expand
from tidemill.job.document import Document
from tidemill.job.model import Job
from tidemill.run.container import Container
from tidemill.stores import Store, open_store


class Site:
    def __init__(self, job: Job, profile: str | None = None) -> None:
        self._job = job
        self._document = Document(_find(profile, job)) if profile else None
        self.conf = Conf()
        if document := self._document:
            conf = document.validate(Conf, document.data or {})
            known = [*Conf.model_fields, *plugins.installed("container")]
            for name in document.data if isinstance(document.data, dict) else ():
                if name not in known:
                    document.report((name,), unknown("section", name, known), at_key=True)
            document.raise_problems()
            assert conf
            self.conf = conf

    def tune(self, **options: int) -> None:
        worker = self.conf.worker.model_copy(update=options)
        self.conf = self.conf.model_copy(update={"worker": worker})

    def location(self, given: str | None = None) -> str:
        return given or expand(self.conf.store) or str(self._job.path.parent / ".tidemill")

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


def _find(name: str, job: Job) -> Path:
    """A name means conf/NAME.yaml: here, beside the job, or in a folder above the job."""
    if Path(name).is_file():
        return Path(name)
    folders = [Path("conf"), *(folder / "conf" for folder in job.path.parents)]
    profiles = {path.stem: path for folder in folders[::-1] for path in folder.glob("*.yaml")}
    if name not in profiles:
        raise JobError(unknown("profile", name, profiles))
    return profiles[name]
