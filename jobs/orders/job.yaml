# Orders joined to payments and refunds, turnover in layers, and an alert for an unpaid order.
name: orders

sources:
  order:
    key: order_id
    time: placed
    fields: {order_id: int, seller_id: int, price: decimal(2), placed: timestamp(ms)}
  seller:
    key: seller_id
    fields: {seller_id: int, name: str}
  payment:
    id: payment_id
    time: time
    arrived: arrived
    lateness: 1m
    fields: {payment_id: str, order_id: int, amount: decimal(2), time: int, arrived: int}
  refund:
    id: refund_id
    time: time
    fields: {refund_id: str, order_id: int, amount: decimal(2), time: int}

tables:
  # The detail layer.
  paid_order:
    row_per: order
    fields:
      order_id: int
      seller_id: int
      placed: timestamp
      paid: decimal(2)
      refunded: decimal(2)
  # The application layer.
  seller_board:
    row_per: seller
    fields: {seller_id: int, name: str, orders: int, turnover: decimal(2)}

# The summary layer.
totals:
  seller_day:
    from: paid_order
    by: seller_id
    every: 1d
    where: paid > 0
    values: {orders: count, turnover: sum(paid - refunded)}
  by_seller:
    from: seller_day
    by: seller_id
    values: {orders: sum(orders), turnover: sum(turnover)}
  by_day:
    from: seller_day
    every: 1d
    values: {sellers: count, turnover: sum(turnover)}

chains:
  order:
    payments: {use: children, input: order, source: payment, by: order_id}
    refunds: {use: children, input: order, source: refund, by: order_id}
    settled: {use: "steps:settle", input: [order, payments, refunds]}
    save: {use: put, input: settled, table: paid_order}
  seller:
    total: {use: lookup, input: seller, source: by_seller, by: seller_id}
    entry:
      use: compute
      input: [seller, total]
      set:
        orders: total["orders"] if total else 0
        turnover: total["turnover"] if total else 0
    save: {use: put, input: entry, table: seller_board}

rules:
  unpaid: {after: order, expect: payment, by: order_id, within: 15m, send: oncall}

receivers:
  oncall: {url: "${ONCALL_URL:-store://order_alerts}"}
