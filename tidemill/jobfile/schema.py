"""The job file as a JSON Schema, for editors. `check` finds more, such as an unknown name."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tidemill import plugins
from tidemill.jobfile.code import as_executor
from tidemill.model import spec

SECTIONS: dict[str, list[type[BaseModel]]] = {
    "sources": [spec.SourceSpec],
    "tables": [spec.TableSpec],
    "totals": [spec.TotalSpec],
    "folds": [spec.FoldSpec, spec.SessionSpec, spec.SequenceSpec],
    "queries": [spec.QuerySpec],
    "variables": [spec.WindowSpec, spec.FormulaSpec],
    "rules": [spec.RuleSpec, spec.AbsenceSpec],
    "receivers": [spec.ReceiverSpec],
    "subchains": [spec.SubchainSpec],
}


def job_schema() -> dict[str, Any]:
    models: list[type[BaseModel]] = [spec.JobSpec, spec.StepSpec]
    models += (model for each in SECTIONS.values() for model in each)
    known = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    job, step = known.pop("JobSpec"), known["StepSpec"]
    for section, kinds in SECTIONS.items():
        choices = [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]
        job["properties"][section]["additionalProperties"] = {"anyOf": choices}
    steps = {"type": "object", "additionalProperties": {"$ref": "#/$defs/StepSpec"}}
    job["properties"]["chains"]["additionalProperties"] = steps
    known["SubchainSpec"]["properties"]["steps"] |= steps
    step["allOf"] = []
    for name, entry in sorted(plugins.installed("executor").items()):
        if entry.module.startswith("tidemill.") and (params := as_executor(entry.load()).Params):
            options = params.model_json_schema()
            known |= options.pop("$defs", {})
            options["properties"] |= dict.fromkeys(step["properties"], True)
            step["allOf"].append({"if": {"properties": {"use": {"const": name}}}, "then": options})
    version = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": version, **job, "title": "A Tidemill job", "$defs": known}
