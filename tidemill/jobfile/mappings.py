"""Jobs that Python builds."""

import atexit
import runpy
import shutil
import sys
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidemill.jobfile.document import Document
from tidemill.model.errors import JobError, described
from tidemill.model.job import Job


def defined_in(file: Path) -> Mapping[str, Any]:
    sys.path.insert(0, str(file.resolve().parent))  # as when Python runs it
    try:
        job = runpy.run_path(str(file)).get("job")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f":{each.lineno}" for each in frames[::-1] if each.filename == str(file)), "")
        raise JobError(f"{file}{line}: {described(error)}") from error
    if not isinstance(job, Mapping):
        raise JobError(f"{file}: define `job` as a mapping with the keys of a job file")
    return job


def written_out(job: Job, document: Document) -> Path:
    """Return its job file, beside copies of its modules, in a folder that this process removes."""
    folder = Path(tempfile.mkdtemp(prefix="tidemill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for path in job.files:
        copy = folder / path.relative_to(job.path.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (file := folder / "job.yaml").write_text(document.text, encoding="utf-8")
    return file
