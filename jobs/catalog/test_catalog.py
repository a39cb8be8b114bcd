from pathlib import Path

import pytest

from tidemill.testing import Sandbox, check_parity


@pytest.fixture
def shop():
    item = {"id": 1, "seller_id": 7, "category_id": 3, "title": " Oak   desk", "status": "on_sale"}
    with Sandbox(
        Path(__file__).parent,
        item=[item | {"price_cents": 9900}],
        sku=[
            {"id": 10, "item_id": 1, "colour": "red", "stock": 2},
            {"id": 11, "item_id": 1, "colour": "blue", "stock": 0},
        ],
        seller=[{"id": 7, "name": "Desk Depot", "country": "NO"}],
        category=[{"id": 2, "name": "Home"}, {"id": 3, "name": "Desks", "parent_id": 2}],
    ) as sandbox:
        yield sandbox


def test_an_item_on_sale_has_a_row(shop):
    assert shop.get("catalog", 1) == {
        "id": 1,
        "title": "Oak desk",
        "price_cents": 9900,
        "seller_name": "Desk Depot",
        "seller_country": "NO",
        "category_path": "Home > Desks",
        "sku_count": 2,
        "stock": 2,
        "colours": ["red"],
    }


def test_renaming_a_top_category_reaches_the_item(shop):
    shop.upsert("category", {"id": 2, "name": "Office"})
    assert shop.get("catalog", 1)["category_path"] == "Office > Desks"


def test_an_item_outlives_its_seller(shop):
    shop.delete("seller", 7)
    assert shop.get("catalog", 1)["seller_name"] is None


def test_a_sku_that_moves_takes_its_stock_along(shop):
    shop.upsert("sku", {"id": 10, "item_id": 2, "colour": "red", "stock": 2})
    shop.upsert("item", {"id": 2, "status": "on_sale"})
    assert [row["stock"] for row in shop.rows("catalog")] == [0, 2]


def test_an_item_that_is_sold_out_loses_its_row(shop):
    shop.upsert("item", {"id": 1, "status": "sold_out"})
    assert shop.rows("catalog") == []


def test_parity():
    check_parity(Path(__file__).parent, Path(__file__).parent / "sample" / "snapshot")
