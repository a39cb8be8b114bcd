# A search team's product table: one row for each item on sale, joined from four source tables.
name: catalog
versions: binlog

sources:
  item:
    key: id
    fields: {id: int, seller_id: int, category_id: int, title: str, price_cents: int, status: str}
  sku:      {key: id, fields: {id: int, item_id: int, colour: str, stock: int}}
  seller:   {key: id, fields: {id: int, name: str, country: str}}
  category: {key: id, fields: {id: int, name: str, parent_id: int}}

tables:
  catalog:
    row_per: item
    fields:
      id: int
      title: str
      price_cents: int
      seller_name: str
      seller_country: str
      category_path: str
      sku_count: int
      stock: int
      colours: json

chains:
  item:
    live:    {use: filter, input: item, where: "status == 'on_sale'"}
    shop:    {use: lookup, input: live, source: seller, by: seller_id}
    leaf:    {use: lookup, input: live, source: category, by: category_id}
    branch:  {use: lookup, input: leaf, source: category, by: parent_id}
    skus:    {use: children, input: live, source: sku, by: item_id}
    product: {use: "steps:build_product", input: [live, shop, leaf, branch, skus]}
    save:    {use: put, input: product, table: catalog}
