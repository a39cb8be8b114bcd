# For `scripts/services start hbase hadoop kafka`: dump --on hadoop, and stream --on beam or local.
store: hbase://127.0.0.1:9090/tidemill
hadoop:
  scratch: hdfs://127.0.0.1:8020/tmp/tidemill
  home: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/hadoop
  maps: 2  # the one node has room for two at a time
