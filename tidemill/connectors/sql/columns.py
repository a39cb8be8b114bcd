"""The column that holds a field in each database, and what would be lost in another."""

import math
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.ext.compiler import compiles

from tidemill.model.types import EXACT, Type

MYSQL_DIGITS, MYSQL_PLACES, MYSQL_KEY_CHARACTERS = 65, 30, 750
EXACT_NUMBERS = "NUMERIC", "DECIMAL"
PLAIN: dict[Any, Any] = {int: sql.BigInteger, float: sql.Double, bool: sql.Boolean, date: sql.Date}
PLAIN |= {str: sql.Text, bytes: sql.LargeBinary}


class JsonText(sql.JSON):
    """MySQL's own type rounds the last digit of some floats, and SQLite's turns 1.0 into 1."""


@compiles(JsonText)
def _json_text(kind: JsonText, compiler: Any, **options: Any) -> str:
    return "TEXT" if compiler.dialect.name == "sqlite" else "LONGTEXT CHARACTER SET utf8mb4"


def column_type(kind: Type, dialect: sql.Dialect, key_fields: int) -> Any:
    """`key_fields` is how many the key has if this is one of them, and otherwise 0."""
    if kind.is_nested:
        return (postgresql.JSONB if dialect.name == "postgresql" else JsonText)(none_as_null=True)
    if dialect.name == "sqlite":  # whose numbers are all floats, and which has no times
        return PLAIN.get(kind.python, sql.Text)()
    if dialect.name == "postgresql":
        if kind.python is Decimal:
            return sql.Numeric() if kind.scale is None else sql.Numeric(1000, kind.scale)
        return PLAIN.get(kind.python, partial(sql.DateTime, timezone=True))()
    size = min(500, MYSQL_KEY_CHARACTERS // key_fields) if key_fields else 0
    if kind.python is str:
        # Under any other collation, `a`, `A` and `a ` would be one key.
        exact = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", 0) else "utf8mb4_0900_bin"
        return mysql.VARCHAR(size, collation=exact) if size else mysql.LONGTEXT(charset="utf8mb4")
    if kind.python is bytes:
        return sql.VARBINARY(size) if size else mysql.LONGBLOB()
    if kind.python is Decimal:
        return sql.Numeric(MYSQL_DIGITS, _mysql_places(kind))
    return PLAIN.get(kind.python, partial(mysql.DATETIME, fsp=6))()


def converter(kind: Type, dialect: str, is_key: bool) -> Callable[[Any], Any] | None:
    """Return what makes a value, not null, fit its column. It raises ValueError if none can."""
    if dialect == "sqlite" and kind.python is Decimal and is_key:  # where 1.5 and 1.50 are one
        return lambda value: kind.to_text(kind.convert(value.normalize(EXACT))).decode()
    if dialect == "sqlite" and kind.python in (Decimal, datetime):
        return lambda value: kind.to_text(value).decode()
    if dialect == "mysql" and kind.python is datetime:
        return lambda value: value.replace(tzinfo=None)
    if dialect == "mysql" and kind.python is Decimal:
        return _within_mysqls_places
    if dialect != "postgresql" and kind.python is float:
        return lambda value: value if math.isfinite(value) else None
    return None


def loss(kind: Type, column: Any, dialect: str, is_key: bool) -> str:
    """Say what a column that someone else made would lose of a field without an error."""
    name, places = type(column).__name__.upper(), getattr(column, "scale", None)
    is_text = isinstance(column, sql.String)
    if kind.is_nested:
        is_json = isinstance(column, sql.JSON)
        return "" if is_json or (is_text and dialect != "postgresql") else "its structure"
    if kind.python is int and not isinstance(column, sql.Integer) and name not in EXACT_NUMBERS:
        return "digits"
    if kind.python is bytes and not re.search("BLOB|BYTEA|VARBINARY", name):
        return "its bytes"
    if kind.python is bool and not isinstance(column, sql.Boolean | sql.Integer):
        return "its spelling"
    if kind.python is date and not (isinstance(column, sql.Date) or is_text):
        return "its spelling"
    if not is_text and (kind.python is str or (kind.python is Decimal and dialect == "sqlite")):
        return "its spelling"
    if dialect == "sqlite":
        return ""
    if kind.python is float:
        return "" if "DOUBLE" in name else "digits"
    # PostgreSQL cuts off, with no error, the spaces that a length leaves no room for.
    is_cut = name == "CITEXT" or (dialect == "postgresql" and getattr(column, "length", None))
    if kind.python is str and (name in ("CHAR", "NCHAR") or (is_key and is_cut)):
        return "letter case or last spaces"
    if kind.python is Decimal and not isinstance(column, sql.String):
        wanted = _mysql_places(kind) if dialect == "mysql" else kind.scale
        is_exact = name in EXACT_NUMBERS
        is_roomy = is_exact and (places is None or (wanted is not None and places >= wanted))
        return "" if is_roomy else "decimal places"
    if kind.python is datetime:
        digits = getattr(column, "precision", None)
        if dialect == "mysql":
            digits = getattr(column, "fsp", None) or 0
        return "" if isinstance(column, sql.DateTime) and digits in (None, 6) else "microseconds"
    is_exact = str(getattr(column, "collation", "")).endswith(("nopad_bin", "0900_bin"))
    is_folded = is_key and kind.python is str and dialect == "mysql" and not is_exact
    return "letter case or last spaces" if is_folded else ""


def _mysql_places(kind: Type) -> int:
    return MYSQL_PLACES if kind.scale is None else min(kind.scale, MYSQL_PLACES)


def _within_mysqls_places(value: Decimal) -> Decimal:
    if int(value.normalize(EXACT).as_tuple().exponent) < -MYSQL_PLACES:
        raise ValueError(f"MySQL would round a decimal to {MYSQL_PLACES} places")
    return value
