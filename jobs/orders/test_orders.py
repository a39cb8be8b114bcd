from decimal import Decimal
from pathlib import Path

import pytest

from tidemill.testing import Sandbox, check_parity

JOB, MINUTE = Path(__file__).parent, 60_000
ORDER = {"order_id": 1, "seller_id": 7, "price": "19.90", "placed": 0}
PAYMENT = {"payment_id": "p", "order_id": 1, "amount": "19.90", "time": MINUTE}


@pytest.fixture
def shop():
    with Sandbox(JOB, seller=[{"seller_id": 7, "name": "Desk Depot"}]) as sandbox:
        yield sandbox


def test_turnover_follows_payments_refunds_and_deletes(shop):
    shop.emit("payment", PAYMENT, PAYMENT)
    shop.upsert("order", ORDER)
    assert shop.get("seller_board", 7)["turnover"] == Decimal("19.90")
    shop.emit("refund", {"refund_id": "r", "order_id": 1, "amount": "5", "time": 0})
    assert shop.get("seller_board", 7)["turnover"] == Decimal("14.90")
    shop.delete("order", 1)
    assert shop.get("seller_board", 7)["turnover"] == 0
    assert shop.rows("by_day") == []


def test_an_order_alerts_once_it_has_waited(shop):
    shop.upsert("order", ORDER, ORDER | {"order_id": 2})
    shop.emit("payment", PAYMENT)
    shop.advance(16 * MINUTE)
    assert shop.rows("unpaid") == []
    shop.advance(17 * MINUTE)
    assert [row["order_id"] for row in shop.rows("unpaid")] == [2]


def test_parity():
    check_parity(JOB, JOB / "sample" / "archive", histories=5)
