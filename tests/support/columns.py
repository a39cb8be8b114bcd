"""Every type of column, with values at its edges: (column, field, SQL literal, expected value)."""

from datetime import UTC, date, datetime
from decimal import Decimal


def at(*parts):
    return datetime(*parts, tzinfo=UTC)


def of(column, field, *values):
    """A value that is no pair is its own literal."""
    pairs = (each if isinstance(each, tuple) else (repr(each), each) for each in values)
    return [(column, field, *pair) for pair in pairs]


DOCUMENT = """'{"b": [1.5, "é", -70000, 12345678901, true], "a": null, "c": {"d": 1e100}}'"""
PARSED = {"a": None, "b": [1.5, "é", -70000, 12345678901, True], "c": {"d": 1e100}}
LONG = "x" * 70_000
# The session's zone is two hours ahead of UTC.
MYSQL = [
    *of("tinyint", "int", -128, ("null", None)),
    *of("tinyint unsigned", "int", 255),
    *of("tinyint(1)", "bool", ("1", True)),
    *of("year", "int", 1901, 2155),
    *of("smallint", "int", -32768),
    *of("smallint unsigned", "int", 65535),
    *of("mediumint", "int", -8388608),
    *of("mediumint unsigned", "int", 16777215),
    *of("int default 7", "int", -(2**31), ("null", None)),
    *of("int(12) unsigned zerofill", "int", 2**32 - 1, 5),
    *of("bigint", "int", -(2**63)),
    *of("bigint unsigned", "int", 2**64 - 1),
    *of("decimal(12,4)", "decimal(4)", ("-0.188", Decimal("-0.1880")), ("0", Decimal("0.0000"))),
    *of("decimal(65,30)", "decimal(30)", (text := f"-{'9' * 35}.{'0' * 29}1", Decimal(text))),
    *of("decimal(9,0)", "decimal(0)", ("999999999", Decimal(999999999))),
    *of("decimal(40,20)", "str", (text := "0.00000000000000000012", text)),
    *of("float", "float", 1.1, 16777216.0, -3.4e38),
    *of("double", "float", ("0.1e0 + 0.2e0", 0.30000000000000004), 1.7976931348623157e308, 5e-324),
    *of("bit(1)", "bool", ("1", True)),
    *of("bit(10)", "int", 513),
    *of("bit(64)", "int", 2**64 - 2),
    *of(
        "point",
        "bytes",
        (
            "point(1, 2)",
            bytes.fromhex("00000000 01 01000000")
            + bytes.fromhex("000000000000f03f 0000000000000040"),
        ),
    ),
    *of("char(255)", "str", ("'茶 😀 '", "茶 😀")),
    *of("varchar(9)", "str", "", " a ", ("'a\\0\\\\'", "a\0\\")),
    *of("varchar(9) charset latin1", "str", "crème €", ("x'81'", "\x81")),
    *of("varchar(9) charset cp1251", "str", "чай"),
    *of("varchar(9) charset gbk", "str", "茶"),
    *of("varchar(9) charset sjis", "str", "お茶"),
    *of("varchar(9) charset utf8mb3", "str", "茶"),
    *of("varchar(9) charset utf16", "str", "ab茶😀"),
    *of("varchar(9) charset utf32", "str", "ab😀"),
    *of("char(3) charset ucs2", "str", "é"),
    *of("tinytext charset ascii", "str", "a"),
    *of("text", "str", "茶 😀"),
    *of("mediumtext", "str", ("repeat('x', 70000)", LONG)),
    *of("longtext charset latin1", "str", "é"),
    *of("binary(4)", "bytes", ("x'ff01'", b"\xff\x01\0\0")),
    *of("varbinary(300)", "bytes", ("x'00ff00'", b"\0\xff\0"), ("''", b"")),
    *of("tinyblob", "bytes", ("'abc'", b"abc")),
    *of("longblob", "bytes", ("x'c3'", b"\xc3")),
    *of("enum('b','a','it''s')", "str", "a", "it's"),
    *of("enum('é','b') charset latin1", "str", "é"),
    *of("set('z','y','x')", "str", ("'x,z'", "z,x"), ""),
    *of("set('a\\\\b','c')", "str", "a\\b,c"),
    *of("date", "date", ("'1000-01-01'", date(1000, 1, 1)), ("'9999-12-31'", date.max)),
    *of("date", "date", ("'0000-00-00'", None), ("'2020-00-17'", None)),
    *of("datetime", "timestamp(ms)", ("'0050-01-02 03:04:05'", at(50, 1, 2, 3, 4, 5))),
    *of("datetime", "timestamp(ms)", ("'0000-00-00'", None)),
    *of(
        "datetime(3)",
        "timestamp(ms)",
        ("'1969-12-31 23:59:59.5'", at(1969, 12, 31, 23, 59, 59, 500000)),
    ),
    *of(
        "datetime(6)",
        "timestamp(us)",
        ("'9999-12-31 23:59:59.999999'", at(9999, 12, 31, 23, 59, 59, 999999)),
    ),
    *of(
        "timestamp(2) null",
        "timestamp",
        ("'2020-07-17 12:00:00.25'", at(2020, 7, 17, 10, 0, 0, 250000)),
    ),
    *of("timestamp null", "timestamp", ("'0000-00-00'", None)),
    *of("time", "str", "838:59:59", "-01:02:03", "00:00:00"),
    *of("time(1)", "str", "100:02:03.5", "-00:00:00.5"),
    *of("time(3)", "str", "-01:02:03.25"),
    *of("time(6)", "str", "-838:59:58.000001"),
    *of("json", "json", (DOCUMENT, PARSED), ("'\"1\"'", "1"), ("'[]'", [])),
    *of("json", "json", ("json_array(repeat('x', 70000), 70000)", [LONG, 70000])),
    *of(
        "json",
        "json",
        ("json_object('d', cast('2020-07-17' as date), 'n', 1.50)", {"d": "2020-07-17", "n": 1.5}),
    ),
]
MYSQL_ONLY = [
    *of(
        "json",
        "json",
        ("json_array(cast('2020-07-17 10:00' as datetime))", ["2020-07-17 10:00:00.000000"]),
    ),
    *of("json", "json", ("json_array(cast('-01:02' as time))", ["-01:02:00.000000"])),
]
MYSQL_9_ONLY = of("vector(1)", "bytes", ("string_to_vector('[1]')", b"\0\0\x80?"))
MARIADB_ONLY = [
    *of("uuid", "str", "123e4567-e89b-12d3-a456-426614174000"),
    *of("inet6", "str", "2001:db8::"),
    *of("inet4", "str", "10.0.0.0"),
]
POSTGRES_TYPES = (
    "create extension hstore; create type mood as enum ('ok'); create domain cents as numeric(9,2)"
)
POSTGRES = [
    *of("smallint", "int", -32768, ("null", None)),
    *of("int default 7", "int", -(2**31), ("null", None)),
    *of("bigint", "int", -(2**63)),
    *of("oid", "int", 2**32 - 1),
    *of("boolean", "bool", True, False),
    *of("numeric(12,4)", "decimal(4)", ("-0.188", Decimal("-0.1880"))),
    *of("numeric", "decimal", (f"{'9' * 50}.50", Decimal(f"{'9' * 50}.5"))),
    *of("cents", "decimal(2)", ("1.5", Decimal("1.50"))),
    *of("money", "decimal(2)", ("-1234.5", Decimal("-1234.50"))),
    *of("real", "float", 1.1, ("'-infinity'", float("-inf"))),
    *of("double precision", "float", 0.30000000000000004, 5e-324),
    *of("bit(1)", "bool", ("'1'", True)),
    *of("bit(10)", "int", ("'1000000001'", 513)),
    *of("bit varying(20)", "int", ("'100000001'", 257)),
    *of("char(4)", "str", ("'é'", "é   ")),
    *of("varchar(9)", "str", "", "茶 😀", ("E'a\\\\N\\t\\n'", "a\\N\t\n")),
    *of("text", "str", ("repeat('x', 70000)", LONG)),
    *of("bytea", "bytes", ("'\\x00ff'", b"\0\xff"), ("''", b"")),
    *of("mood", "str", "ok"),
    *of("uuid", "str", "123e4567-e89b-12d3-a456-426614174000"),
    *of("inet", "str", "10.0.0.1", "2001:db8::/32"),
    *of("cidr", "str", "10.0.0.0/8"),
    *of("macaddr", "str", "08:00:2b:01:02:03"),
    *of("xml", "str", "<a>é</a>"),
    *of("int4range", "str", "[1,5)"),
    *of("tsvector", "str", ("'a b'", "'a' 'b'")),
    *of("point", "str", "(1,2)"),
    *of("date", "date", ("'0001-01-01'", date.min), ("'1969-12-31'", date(1969, 12, 31))),
    *of("date", "date", ("'infinity'", date.max), ("'-infinity'", date.min)),
    *of(
        "timestamp",
        "timestamp(us)",
        ("'1969-12-31 23:59:59.5'", at(1969, 12, 31, 23, 59, 59, 500000)),
    ),
    *of("timestamp", "timestamp(us)", ("'infinity'", at(9999, 12, 31, 23, 59, 59, 999999))),
    *of("timestamp(3)", "timestamp(ms)", ("'-infinity'", at(1, 1, 1))),
    *of(
        "timestamptz", "timestamp", ("'2020-07-17 12:00:00.25'", at(2020, 7, 17, 10, 0, 0, 250000))
    ),
    *of("timestamptz", "timestamp", ("'-infinity'", at(1, 1, 1))),
    *of("time", "str", "24:00:00", "10:02:03.000001"),
    *of("timetz", "str", ("'01:00:00.5+02'", "23:00:00.5Z")),
    *of("interval", "int", ("'1 year 2 mons -3 days 04:05:06.5'", 36_572_706_500_000)),
    *of("json", "json", (DOCUMENT, PARSED), ("'\"1\"'", "1")),
    *of("jsonb", "json", ("""'{"b": [1.5, "é"], "a": null}'""", {"a": None, "b": [1.5, "é"]})),
    *of("hstore", "json", ("""'a=>1, "b\\""=>NULL'""", {"a": "1", 'b"': None})),
    *of("int[]", "json", ("'{1,NULL,-3}'", [1, None, -3]), ("'{}'", [])),
    *of("text[]", "json", ("""array['', 'NULL', 'a,"b\\', '{}']""", ["", "NULL", 'a,"b\\', "{}"])),
    *of("boolean[]", "json", ("'{t,f}'", [True, False])),
    *of("float8[]", "json", ("'{1.5}'", [1.5])),
    *of("uuid[]", "json", (f"'{{{(text := '123e4567-e89b-12d3-a456-426614174000')}}}'", [text])),
    *of("numeric[]", "json", ("'{1.50}'", ["1.50"])),
]
