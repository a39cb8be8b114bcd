"""Groups that keep a key's first few records: the newest, or the top by an expression."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tidemill.model.records import Record, Schema
from tidemill.model.schemas import ENTRIES, Group, SourceSchema


class Ranking(NamedTuple):
    of: Callable[[Record], Any]
    """A record whose rank is None is left out."""
    kind: Any
    """The class of a rank."""
    is_descending: bool = True


def first(
    entry: Schema, root: SourceSchema, ranking: Ranking, count: int, sub_key: Sequence[str]
) -> Group:
    """Records of equal rank go by their roots' keys, in the same direction.

    Each root keeps its own share, so when a listed record goes, the next one moves up.
    """

    def start(key: bytes, records: Sequence[Record]) -> Any:
        typed = [entry.read(record) for record in records]
        ranked = [
            (rank, root.key.decode(key), number, record)
            for number, record in enumerate(typed)
            if (rank := ranking.of(record)) is not None
        ]
        return merge([ranked])

    def merge(summaries: Sequence[Any]) -> Any:
        ranked = [each for one in summaries for each in one]
        ranked.sort(key=itemgetter(0, 1, 2), reverse=ranking.is_descending)
        if sub_key:
            best: dict[Any, Any] = {}
            for each in ranked:
                best.setdefault(tuple(each[3][field] for field in sub_key), each)
            ranked = list(best.values())
        return ranked[:count]

    def finish(summary: Any) -> Record:
        return {ENTRIES: [each[3] for each in summary]}

    summary = list[tuple[ranking.kind, tuple[root.key.classes], int, entry.typed]]  # type: ignore[name-defined]
    return Group(b"", summary, start, merge, finish, rank=ranking.of)
