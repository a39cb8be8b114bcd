"""What a statement in the binlog means for a source. Rows change unseen under some of them."""

import re
from collections.abc import Iterable
from typing import Literal

COMMENT_OR_TEXT = re.compile(r"/\*(?!M?!).*?\*/|(?:-- |#)[^\n]*|'(?:[^'\\]|\\.)*'", re.DOTALL)
NAME = r'(?:`[^`]+`|"[^"]+"|[\w$]+)'
HARMLESS = (
    r"ANALYZE|OPTIMIZE|FLUSH|GRANT|REVOKE|SAVEPOINT|RELEASE|CREATE TABLE"
    r"|(CREATE|DROP) (?!(OR REPLACE )?TABLE)"
)
ALTERS_ROWS = r"\b(PARTITION|TABLESPACE|CONVERT|IGNORE|RENAME (?!COLUMN|INDEX|KEY))"


def effect(
    statement: str, current: str, database: str, table: str, fields: Iterable[str]
) -> Literal["none", "truncate", "unknown"]:
    """`current` is the statement's default database. When in doubt, the effect is unknown."""
    text = " ".join(COMMENT_OR_TEXT.sub(" ", statement).split()).upper()
    database, table = database.upper(), table.upper()
    names = {
        (prefix.strip('`"') or current.upper(), name.strip('`"'))
        for prefix, name in re.findall(rf"(?:({NAME}) ?\. ?)?({NAME})", text)
    }
    if re.match(r"(DROP|CREATE OR REPLACE) (DATABASE|SCHEMA)", text):
        return "unknown" if any(name == database for _, name in names) else "none"
    if (database, table) not in names or re.match(HARMLESS, text):
        return "none"
    if text.startswith("TRUNCATE"):
        return "truncate"
    if text.startswith("ALTER") and not re.search(ALTERS_ROWS, text):
        changed = re.findall(
            rf"\b(?:MODIFY|CHANGE|DROP|RENAME) (?:COLUMN )?(?:IF EXISTS )?({NAME})", text
        )
        if not {name.strip('`"') for name in changed} & {field.upper() for field in fields}:
            return "none"
    return "unknown"
