"""Check where a job's rows go besides the store: each `publish` and each `send`."""

from collections.abc import Mapping

from tidemill import plugins
from tidemill.jobfile.code import Code
from tidemill.jobfile.document import Document
from tidemill.jobfile.tables import Tables
from tidemill.model.errors import unknown
from tidemill.model.spec import ReceiverSpec

SECTIONS = "tables", "totals", "folds", "variables", "rules"


def check_outputs(
    document: Document, code: Code, tables: Tables, receivers: Mapping[str, ReceiverSpec | None]
) -> None:
    senders = dict.fromkeys(_of_alerts(document), "alerts")
    places: dict[tuple[str, str], str] = {}
    for section in SECTIONS:
        for name, raw in document.section(section).items():
            if not (table := tables.table(name)):
                continue
            if scheme := (raw.get("publish") or "").partition("://")[0]:
                with document.catching((section, name, "publish")):
                    if not (sink := code.plugin("sink", scheme)).takes_rows:
                        raise ValueError(f"{scheme}:// takes alerts, and not a table's rows")
                    if not sink.keeps_tickets:
                        raise ValueError(f"{scheme}:// takes rows only by `send`, as a receiver")
            for receiver in table.send:
                with document.catching((section, name, "send")):
                    if receiver not in receivers:
                        raise ValueError(unknown("receiver", receiver, receivers))
                    if (other := senders.setdefault(receiver, name)) != name:
                        raise ValueError(f"{receiver} takes {other} already: add another receiver")
                    if options := receivers[receiver]:
                        is_database = _sink_of(code, options) == "sql"
                        place = options.url, (options.table or name) * is_database
                        if (other := places.setdefault(place, receiver)) != receiver:
                            raise ValueError(f"{receiver} and {other} write to the same place")


def _of_alerts(document: Document) -> list[str]:
    lists = (raw.get("send") for raw in document.section("rules").values() if type(raw) is dict)
    return [str(name) for each in lists for name in (each if type(each) is list else [each])]


def _sink_of(code: Code, options: ReceiverSpec) -> str:
    """Note its package for the tasks. A URL that is all in the environment is checked later."""
    if options.url.startswith("${"):
        return "sql"
    name = plugins.sink_for(options.url)
    if not code.plugin("sink", name).takes_rows:
        raise ValueError(f"{name}:// takes alerts, and not a table's rows")
    if name == "redis":
        raise ValueError("Redis is no receiver: give the table `redis`")
    return name
