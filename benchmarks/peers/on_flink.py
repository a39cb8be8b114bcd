"""Flink SQL over a Debezium file for each table, with its state on the heap and no checkpoints."""

import sys

from pyflink.table import EnvironmentSettings, TableEnvironment

TABLES = {
    "item": "id INT, seller_id INT, category_id INT, title STRING, price_cents INT, status STRING",
    "sku": "id INT, item_id INT, colour STRING, stock INT",
    "seller": "id INT, name STRING, country STRING",
    "category": "id INT, name STRING, parent_id INT",
}
OUTPUT = """id INT, title STRING, price_cents INT, seller_name STRING, seller_country STRING,
            category_path STRING, sku_count BIGINT, stock INT, colours STRING"""
SETTINGS = {
    "parallelism.default": "1",  # a second reader would take a file's changes out of order
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2 s",
    "table.exec.mini-batch.size": "100000",
    "pipeline.object-reuse": "true",
    "rest.bind-address": "127.0.0.1",
}
QUERY = r"""
INSERT INTO `catalog`
SELECT item.id, TRIM(REGEXP_REPLACE(title, '\s+', ' ')), price_cents, seller.name, country,
       COALESCE(branch.name || ' > ', '') || leaf.name,
       COALESCE(sku_count, 0), COALESCE(stock, 0), colours
  FROM item
  LEFT JOIN seller ON seller.id = seller_id
  LEFT JOIN category leaf ON leaf.id = category_id
  LEFT JOIN category branch ON branch.id = leaf.parent_id
  LEFT JOIN (SELECT item_id, COUNT(*) AS sku_count, SUM(stock) AS stock,
                    LISTAGG(CASE WHEN stock > 0 THEN colour END) AS colours
               FROM sku GROUP BY item_id) skus ON item_id = item.id
 WHERE status = 'on_sale'
"""


def main(input: str, output: str) -> None:
    flink = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    for name, value in SETTINGS.items():
        flink.get_config().set(name, value)
    files = "WITH ('connector' = 'filesystem', 'format' = 'debezium-json', 'path' = '{}')".format
    for name, fields in TABLES.items():
        key = "PRIMARY KEY (id) NOT ENFORCED"
        flink.execute_sql(f"CREATE TABLE {name} ({fields}, {key}) {files(f'{input}/{name}.jsonl')}")
    flink.execute_sql(f"CREATE TABLE `catalog` ({OUTPUT}) {files(output)}")
    flink.execute_sql(QUERY).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
