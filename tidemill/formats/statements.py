"""What a statement in MySQL's binlog means for a source. Rows change unseen under some of them."""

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
    r"ANALYZE|OPTIMIZE|XA |FLUSH|GRANT|REVOKE|SAVEPOINT|RELEASE|CREATE TABLE"
    r"|(CREATE|DROP) (?!(OR REPLACE )?TABLE)"
)
ALTERS_ROWS = (
    r"\b(PARTITION(ING)?|TABLESPACE|CONVERT|IGNORE|VERSIONING|RENAME(?! (COLUMN|INDEX|KEY)\b))\b"
)


def bare(statement: str) -> str:
    """Take out its comments and its texts."""
    return " ".join(COMMENT_OR_TEXT.sub(r" \1 ", statement).split())


def named(statement: str, current: str) -> list[tuple[str, str]]:
    """Return all that may be a (database, table), in order. Most of them are just words."""
    found = re.findall(rf"(?:({NAME}) ?\. ?)?({NAME})", bare(statement))
    return [(prefix.strip('`"') or current, name.strip('`"')) for prefix, name in found]


def altered(statement: str, current: str) -> tuple[str, str] | None:
    """Return the table of a plain ALTER TABLE."""
    names = named(statement, current)[:3]
    return names[2] if [name.upper() for _, name in names[:-1]] == ["ALTER", "TABLE"] else None


def drops_database(statement: str) -> bool:
    return bool(re.match(r"(DROP|CREATE OR REPLACE) (DATABASE|SCHEMA)", bare(statement).upper()))


def writes_rows(statement: str) -> bool:
    return bool(re.match(r"(INSERT|UPDATE|DELETE|REPLACE|LOAD|WITH)\b", bare(statement).upper()))


def members(column_type: str) -> list[str]:
    """Return the names that an ENUM or a SET lists."""
    quoted = re.findall(r"'((?:[^']|'')*)'", column_type)
    return [name.replace("''", "'").replace("\\\\", "\\") for name in quoted]


def chosen(names: list[str], bits: int) -> str:
    """Spell the value of a SET."""
    return ",".join(name for n, name in enumerate(names) if bits >> n & 1)


def effect(
    statement: str, current: str, database: str, table: str, fields: Iterable[str]
) -> Literal["none", "truncate", "unknown"]:
    """`current` is the statement's default database. When in doubt, the effect is unknown."""
    exact = named(statement, current)
    is_exact, text = (database, table) in exact, bare(statement).upper()
    names = {(prefix.upper(), name.upper()) for prefix, name in exact}
    database, table = database.upper(), table.upper()
    if drops_database(statement):
        return "unknown" if any(name == database for _, name in names) else "none"
    if (database, table) not in names or re.match(HARMLESS, text):
        return "none"
    if text.startswith("TRUNCATE"):
        return "truncate" if is_exact else "unknown"  # letter case may tell two tables apart
    if text.startswith("ALTER") and not re.search(ALTERS_ROWS, text):
        if (subject := altered(statement.upper(), current.upper())) and subject != (
            database,
            table,
        ):
            return "none"  # as when another table gets a foreign key to this one
        changed = re.findall(
            rf"\b(?:MODIFY|CHANGE|DROP|RENAME) (?:COLUMN )?(?:IF EXISTS )?({NAME})", text
        )
        if not {name.strip('`"') for name in changed} & {field.upper() for field in fields}:
            return "none"
    return "unknown"
