from tidemill import Record


def build_product(
    item: Record,
    seller: Record | None,
    leaf: Record | None,
    branch: Record | None,
    skus: list[Record],
) -> Record:
    names = [category["name"] for category in (branch, leaf) if category and category["name"]]
    in_stock = [sku for sku in skus if (sku["stock"] or 0) > 0]
    return {
        "id": item["id"],
        "title": item["title"] and " ".join(item["title"].split()),
        "price_cents": item["price_cents"],
        "seller_name": seller and seller["name"],
        "seller_country": seller and seller["country"],
        "category_path": " > ".join(names) or None,
        "sku_count": len(skus),
        "stock": sum(sku["stock"] or 0 for sku in skus),
        "colours": sorted({sku["colour"] for sku in in_stock if sku["colour"] is not None}),
    }
