"""Jobs that Python builds, and the schema for editors."""

from copy import deepcopy

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.support.changing import JOB, STEPS, Site
from tests.support.helpers import ROOT, run, write
from tidemill import TidemillError, load_job
from tidemill.jobfile.schema import job_schema
from tidemill.testing import Sandbox


def test_a_mapping_is_the_job_that_its_file_is(tmp_path):
    job = load_job(JOB, folder := Site(tmp_path, "").save())
    assert job.logic == load_job(folder).logic
    with Sandbox(job, sale=[{"id": 1, "cents": 5}]) as box:
        assert box.get("sales", 1)["cents"] == 5


def test_its_mistakes_are_named_by_their_keys(tmp_path):
    job = deepcopy(JOB)
    job["chains"]["sale"]["by"]["source"] = "buyr"
    with pytest.raises(TidemillError, match=r"^chains\.sale\.by\.source: no source named 'buyr'"):
        load_job(job, write(tmp_path, steps_py=STEPS))
    job["chains"]["sale"]["by"]["use"] = print
    with pytest.raises(TidemillError, match="MODULE:NAME"):
        load_job(job, tmp_path)


@pytest.mark.parametrize("on", ["local", "beam", "hadoop", "spark"])
def test_each_container_runs_one(tmp_path, on):
    job = write(tmp_path / "job", job_py=f"job = dict({JOB})", steps_py=STEPS)
    run("full", job, "--input", Site(tmp_path, "").snapshot(), "--on", on)
    assert '"who":"b2@example.org"' in run("get", job, "sales", 1).stdout
    assert (job / ".tidemill").is_dir()


def test_the_schema_takes_the_examples_and_finds_a_slip():
    validator = jsonschema.Draft202012Validator(job_schema())
    validator.check_schema(validator.schema)
    for path in (ROOT / "jobs").glob("*/job.yaml"):
        validator.validate(YAML(typ="safe").load(path))
    for edit in {"sorce": "buyer"}, {"by": 7}:
        job = deepcopy(JOB)
        job["chains"]["sale"]["by"] |= edit
        assert not validator.is_valid(job)
    assert not validator.is_valid(JOB | {"sources": {"t": {"key": "id", "feilds": {}}}})
