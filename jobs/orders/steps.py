from tidemill import Record


def settle(order: Record, payments: list[Record], refunds: list[Record]) -> Record:
    return {
        "order_id": order["order_id"],
        "seller_id": order["seller_id"],
        "placed": order["placed"],
        "paid": sum(payment["amount"] for payment in payments),
        "refunded": sum(refund["amount"] for refund in refunds),
    }
