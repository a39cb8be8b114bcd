"""Spark SQL in local mode over the snapshot, into JSON files."""

import os
import sys

from pyspark.sql import SparkSession

TABLES = {
    "item": "id int, seller_id int, category_id int, title string, price_cents int, status string",
    "sku": "id int, item_id int, colour string, stock int",
    "seller": "id int, name string, country string",
    "category": "id int, name string, parent_id int",
}
SETTINGS = {
    "spark.master": "local[*]",
    "spark.sql.shuffle.partitions": os.cpu_count(),
    "spark.ui.enabled": False,
    "spark.driver.host": "127.0.0.1",
}
QUERY = r"""
select item.id, trim(regexp_replace(title, '\\s+', ' ')) title, price_cents,
       seller.name seller_name, country seller_country,
       coalesce(branch.name || ' > ', '') || leaf.name category_path,
       coalesce(sku_count, 0) sku_count, coalesce(stock, 0) stock, colours
  from item
  left join seller on seller.id = seller_id
  left join category leaf on leaf.id = category_id
  left join category branch on branch.id = leaf.parent_id
  left join (select item_id, count(*) sku_count, sum(stock) stock,
                    collect_set(if(stock > 0, colour, null)) colours
               from sku group by item_id) on item_id = item.id
 where status = 'on_sale'
"""


def main(input: str, output: str) -> None:
    with SparkSession.builder.config(map=SETTINGS).getOrCreate() as spark:
        for name, fields in TABLES.items():
            spark.read.json(f"{input}/{name}.jsonl", fields).createTempView(name)
        spark.sql(QUERY).write.json(output, "overwrite", ignoreNullFields=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
