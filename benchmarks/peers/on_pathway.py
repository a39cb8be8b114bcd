"""Pathway over a file of numbered row versions for each table, with no persistence.

It reads them in one go, so it never builds the table of the snapshot alone.
"""

import sys
from typing import Any

import pathway as pw

TABLES = {
    "item": {"seller_id": int, "category_id": int, "title": str, "price_cents": int, "status": str},
    "sku": {"item_id": int, "colour": str | None, "stock": int},
    "seller": {"name": str, "country": str | None},
    "category": {"name": str, "parent_id": int | None},
}


def current(folder: str, name: str) -> Any:
    schema = pw.schema_from_types(key=int, number=int, gone=bool, **TABLES[name])
    rows = pw.io.jsonlines.read(f"{folder}/{name}.jsonl", schema=schema, mode="static")
    last = rows.groupby(rows.key).reduce(row=pw.reducers.argmax(rows.number))
    return rows.ix(last.row).filter(~pw.this.gone)


def main(input: str, output: str) -> None:
    item, sku, seller, category = (current(input, name) for name in TABLES)
    left, right, this = pw.left, pw.right, pw.this
    skus = sku.groupby(this.item_id).reduce(
        this.item_id,
        count=pw.reducers.count(),
        stock=pw.reducers.sum(this.stock),
        colours=pw.reducers.tuple(pw.if_else(this.stock > 0, this.colour, None), skip_nones=True),
    )
    paths = category.join_left(category.copy(), left.parent_id == right.key).select(
        left.key, path=pw.coalesce(pw.require(right.name + " > ", right.id), "") + left.name
    )
    rows = item.filter(this.status == "on_sale")
    rows = rows.join_left(seller, left.seller_id == right.key).select(
        *left, seller_name=right.name, seller_country=right.country
    )
    rows = rows.join_left(paths, left.category_id == right.key).select(*left, right.path)
    rows = rows.join_left(skus, left.key == right.item_id).select(
        left.key,
        left.price_cents,
        left.seller_name,
        left.seller_country,
        right.colours,
        title=pw.apply_with_type(lambda title: " ".join(title.split()), str, left.title),
        category_path=left.path,
        sku_count=pw.coalesce(right.count, 0),
        stock=pw.coalesce(right.stock, 0),
    )
    pw.io.jsonlines.write(rows, f"{output}/rows.jsonl")
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)


if __name__ == "__main__":
    main(*sys.argv[1:])
