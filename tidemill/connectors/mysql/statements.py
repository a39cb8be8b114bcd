"""What a statement in the binlog means for a source. Rows change unseen under some of them."""

import re
from collections.abc import Iterable
from typing import Literal

# A quoted name is kept, whatever it holds. So is the inside of /*!50000 ... */, which is run.
COMMENT_OR_TEXT = re.compile(
    r"""(`[^`]*`|"(?:[^"\\]|\\.)*")|'(?:[^'\\]|\\.)*'|/\*M?!\d*|/\*.*?\*/|\*/|(?:--\s|#)[^\n]*""",
    re.DOTALL,
)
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
    spelled = " ".join(COMMENT_OR_TEXT.sub(r" \1 ", statement).split())
    exact = {
        (prefix.strip('`"') or current, name.strip('`"'))
        for prefix, name in re.findall(rf"(?:({NAME}) ?\. ?)?({NAME})", spelled)
    }
    is_exact, text = (database, table) in exact, spelled.upper()
    names = {(prefix.upper(), name.upper()) for prefix, name in exact}
    database, table = database.upper(), table.upper()
    if re.match(r"(DROP|CREATE OR REPLACE) (DATABASE|SCHEMA)", text):
        return "unknown" if any(name == database for _, name in names) else "none"
    if (database, table) not in names or re.match(HARMLESS, text):
        return "none"
    if text.startswith("TRUNCATE"):
        return "truncate" if is_exact else "unknown"  # letter case may tell two tables apart
    if text.startswith("ALTER") and not re.search(ALTERS_ROWS, text):
        changed = re.findall(
            rf"\b(?:MODIFY|CHANGE|DROP|RENAME) (?:COLUMN )?(?:IF EXISTS )?({NAME})", text
        )
        if not {name.strip('`"') for name in changed} & {field.upper() for field in fields}:
            return "none"
    return "unknown"
