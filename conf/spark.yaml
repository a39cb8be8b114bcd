# For `scripts/services start hbase spark`: dump --on spark.
store: hbase://127.0.0.1:9090/tidemill
spark:
  master: spark://127.0.0.1:7077
  conf:
    spark.driver.host: 127.0.0.1
    spark.executorEnv.SPARK_LOCAL_IP: 127.0.0.1
    spark.ui.enabled: false
