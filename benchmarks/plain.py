"""The baseline: the catalog as a plain happybase script, one record at a time.

It keeps the same mirrors and reverse indexes as Tidemill. It has no versions and no tickets, so it
is right only with one process and the changes in order.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import happybase

from jobs.catalog.steps import build_product

Row = dict[str, Any]
PARENTS = {
    "seller": (),
    "category": ("parent_id",),
    "sku": ("item_id",),
    "item": ("seller_id", "category_id"),
}


class Plain:
    def __init__(self, connection: happybase.Connection) -> None:
        for name in "mirror", "index", "catalog":
            options = {"max_versions": 1, "bloom_filter_type": "ROW", "block_cache_enabled": True}
            connection.create_table(name, {"d": options})
        self._mirror, self._index = connection.table("mirror"), connection.table("index")
        self._catalog = connection.table("catalog")

    def full(self, folder: Path) -> None:
        for table in PARENTS:
            for row in _lines(folder / f"{table}.jsonl"):
                self._store(table, row)
                if table == "item":
                    self._build(row["id"], row)

    def stream(self, path: Path) -> None:
        for change in _lines(path):
            table, before, after = change["source"]["table"], change["before"], change["after"]
            if before:
                self._forget(table, before, after or {})
            if after:
                self._store(table, after)
            for key in {key for row in (before, after) if row for key in self._items(table, row)}:
                self._build(key, self._get("item", key))

    def _store(self, table: str, row: Row) -> None:
        text = json.dumps(row)
        self._mirror.put(f"{table}/{row['id']}", {"d:row": text})
        for field in PARENTS[table]:
            # A sku lies under its item, so that one read gives all of an item's skus.
            self._index.put(f"{field}/{row[field]}", {f"d:{row['id']}": text * (table == "sku")})

    def _forget(self, table: str, before: Row, after: Row) -> None:
        if gone := before["id"] != after.get("id"):
            self._mirror.delete(f"{table}/{before['id']}", ["d:row"])
        for field in PARENTS[table]:
            if gone or before[field] != after[field]:
                self._index.delete(f"{field}/{before[field]}", [f"d:{before['id']}"])

    def _items(self, table: str, row: Row) -> list[int]:
        if table in ("item", "sku"):
            return [row["id" if table == "item" else "item_id"]]
        if table == "seller":
            return self._under("seller_id", row["id"])
        categories = row["id"], *self._under("parent_id", row["id"])
        return [item for key in categories for item in self._under("category_id", key)]

    def _under(self, field: str, key: int) -> list[int]:
        return [int(column[2:]) for column in self._index.row(f"{field}/{key}")]

    def _get(self, table: str, key: int | None) -> Any:
        cells = key and self._mirror.row(f"{table}/{key}")
        return json.loads(cells[b"d:row"]) if cells else None

    def _build(self, key: int, item: Row | None) -> None:
        if not item or item["status"] != "on_sale":
            self._catalog.delete(str(key), ["d"])
            return
        seller = self._get("seller", item["seller_id"])
        leaf = self._get("category", item["category_id"])
        branch = leaf and self._get("category", leaf["parent_id"])
        skus = [json.loads(text) for text in self._index.row(f"item_id/{key}").values()]
        product = build_product(item, seller, leaf, branch, skus)
        self._catalog.put(str(key), {f"d:{name}": json.dumps(v) for name, v in product.items()})

    def rows(self) -> dict[int, Row]:
        return {
            int(key): {column[2:].decode(): json.loads(text) for column, text in cells.items()}
            for key, cells in self._catalog.scan()
        }


def _lines(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        yield from map(json.loads, file)
