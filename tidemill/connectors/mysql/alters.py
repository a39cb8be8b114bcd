"""The changes to a table's definition that leave every declared value as it was."""

import re
from collections.abc import Mapping

from tidemill.connectors.mysql.values import INTEGERS
from tidemill.formats import statements
from tidemill.formats.statements import NAME

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`"""
ARGUMENTS = rf"\((?:{QUOTED}|[^()'\"`])*\)"
REDEFINITION = re.compile(
    rf"{QUOTED}|\bRENAME\s+COLUMN\s+(?P<was>{NAME})\s+TO\s+(?P<now>{NAME})"
    rf"|\b(?:MODIFY\s+(?:COLUMN\s+)?(?P<name>{NAME})"
    rf"|CHANGE\s+(?:COLUMN\s+)?(?P<old>{NAME})\s+(?P<new>{NAME}))"
    rf"\s*(?P<type>(?:{QUOTED}|{ARGUMENTS}|[^,()'\"`])+)",
    re.IGNORECASE | re.DOTALL,
)
CAPACITY = {"tiny": 255, "": 65_535, "medium": (1 << 24) - 1, "long": (1 << 32) - 1}
ALIASES = {"integer": "int", "numeric": "decimal", "bool": "tinyint", "boolean": "tinyint"}
MOST_BYTES_IN_CHARACTER = 4


def without_widenings(
    statement: str, types: Mapping[str, str], aliases: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Take out of an ALTER the clauses that only widen a column, or rename it as `aliases` expect.

    Also return the new types.
    """
    widened = dict(types)

    def stored(column: str | None) -> str:
        name = (column or "").strip('`"').lower()
        return aliases.get(name, name).lower()

    def left(match: re.Match[str]) -> str:
        if match["was"]:
            return "" if stored(match["was"]) == stored(match["now"]) else match[0]
        name = stored(match["name"] or match["old"])
        is_same = match["name"] or name == stored(match["new"])
        if not (name in types and is_same and is_wider_type(types[name], match["type"])):
            return match[0]
        widened[name] = match["type"].strip()
        return ""

    return REDEFINITION.sub(left, statement), widened


def is_wider_type(old: str, new: str) -> bool:
    """Both are a type with its attributes. An equal one counts."""
    (was, had, old_words), (base, has, words) = _parts(old), _parts(new)
    charset = re.search(r"(?:charset|character set) (\w+)", words)
    needs_value = "not null" in words and "not null" not in old_words
    is_generated = re.search(r"\bas\b", words)
    renumbers = "auto_increment" in words and "auto_increment" not in old_words  # any 0
    if needs_value or is_generated or renumbers or (charset and charset[1] != "utf8mb4"):
        return False
    was_unsigned, is_unsigned = "unsigned" in old_words, "unsigned" in words
    if is_unsigned and not was_unsigned:
        return False
    if was in INTEGERS and base in INTEGERS:
        return INTEGERS.index(base) >= INTEGERS.index(was) + (was_unsigned and not is_unsigned)
    if was == base and base in ("enum", "set"):
        return statements.members(has)[: len(names := statements.members(had))] == names
    before, after = ([*map(int, re.findall(r"\d+", each)), 0, 0] for each in (had, has))
    if was == base == "decimal":  # more places would turn 1.50 into 1.500
        return after[0] >= before[0] and after[1] == before[1]
    if was == base and base in ("char", "varchar", "varbinary", "datetime", "timestamp", "time"):
        return after[0] >= before[0]
    if (was, base) == ("char", "varchar"):
        return after[0] >= before[0]
    for ending, short in ("text", ("char", "varchar")), ("blob", ("varbinary",)):
        if base.endswith(ending) and (was in short or was.endswith(ending)):
            needed = CAPACITY.get(was.removesuffix(ending), MOST_BYTES_IN_CHARACTER * before[0])
            return CAPACITY[base.removesuffix(ending)] >= needed
    return (was, before) == (base, after)


def swapped_in(statement: str, current: str, database: str, table: str) -> bool:
    """Say if it puts in a table's place the copy that gh-ost, or Percona's tool, has made."""
    names = [(d.lower(), n.lower()) for d, n in statements.named(statement, current)]
    words, ours = [name for _, name in names], (database.lower(), table.lower())
    if words[:2] != ["rename", "table"] or words[3::3] != ["to", "to"] or len(words) != 8:
        return False
    is_copy = re.fullmatch(rf"_+{re.escape(ours[1])}_(gho|new)", words[5])
    return bool(is_copy) and names[2] == names[7] == ours


def _parts(definition: str) -> tuple[str, str, str]:
    match = re.match(rf"\s*(\w*)\s*({ARGUMENTS})?(.*)", definition, re.DOTALL)
    assert match
    base = match[1].lower()
    return ALIASES.get(base, base), match[2] or "", statements.bare(match[3]).lower()
