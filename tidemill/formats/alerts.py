"""An alert as text. What an event said is only ever a value, never part of the syntax."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from tidemill.model.records import Record


def columns(alert: Any) -> Record:
    """Return its fields, with those that nest as JSON."""
    return {
        n: msgspec.json.encode(v).decode() if isinstance(v, dict) else v for n, v in alert.items()
    }


def fill(template: str, alert: Any, escape: Callable[[str], str]) -> str:
    """Put the alert's `id`, `rule`, `key`, `end_ms` and key fields in the place of each {NAME}."""
    known = alert["key"] | {name: alert[name] for name in ("id", "rule", "end_ms")}
    known["key"] = ", ".join(map(str, alert["key"].values()))
    return re.sub(
        r"\{(\w+)\}", lambda m: escape(str(known[m[1]])) if m[1] in known else m[0], template
    )
