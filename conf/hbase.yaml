# Engines in their local modes, into the HBase of `scripts/services start hbase`.
store: hbase://127.0.0.1:9090/tidemill
worker:
  threads: 4
