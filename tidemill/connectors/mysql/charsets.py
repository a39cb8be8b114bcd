"""Text in a column's character set, decoded just as the server would."""

import codecs
from functools import partial

from tidemill.connectors.mysql.columns import Decode
from tidemill.connectors.mysql.server import Server

BINARY = 63
UNICODE = dict.fromkeys(("utf8", "utf8mb3", "utf8mb4"), "utf-8")
UNICODE |= {"utf16": "utf-16-be", "ucs2": "utf-16-be", "utf16le": "utf-16-le", "utf32": "utf-32-be"}


class Charsets:
    """Python's codecs for the older sets differ from MySQL's in places, so the server is asked."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._known: dict[int, Decode | None] = {0: None, BINARY: None}

    def decoder(self, collation: int) -> Decode | None:
        """Return None for a column of bytes."""
        if collation not in self._known:
            self._known[collation] = self._find(collation)
        return self._known[collation]

    def _find(self, collation: int) -> Decode:
        listed = "SELECT character_set_name, maxlen FROM information_schema.{} JOIN"
        listed += " information_schema.character_sets USING (character_set_name) WHERE id = %s"
        # MariaDB's newer collations have their ids only in the second view.
        views = "collations", "collation_character_set_applicability"
        name, most_bytes = next(
            r for v in views for r in self._server.query(listed.format(v), collation)
        )
        if name in UNICODE:
            return (
                bytes.decode if UNICODE[name] == "utf-8" else partial(str, encoding=UNICODE[name])
            )
        if most_bytes > 1:
            return lambda data: data.decode() if data.isascii() else self._ask(name, data)
        table = "".join(self._ask_each(name))
        return lambda data: codecs.charmap_decode(data, "strict", table)[0]

    def _ask(self, charset: str, data: bytes) -> str:
        return str(self._server.query(f"SELECT {_converted(charset, data)}")[0][0])

    def _ask_each(self, charset: str) -> list[str]:
        bytewise = ", ".join(_converted(charset, bytes([n])) for n in range(256))
        return [each or "?" for each in self._server.query(f"SELECT {bytewise}")[0]]


def _converted(charset: str, data: bytes) -> str:
    return f"CONVERT(CONVERT(X'{data.hex()}' USING {charset}) USING utf8mb4)"
