# For `scripts/services start hbase kafka flink`: stream --on beam.
store: hbase://127.0.0.1:9090/tidemill
beam:
  options:
    runner: PortableRunner
    job_endpoint: 127.0.0.1:8099
    flink_master: 127.0.0.1:8081
    environment_type: EXTERNAL
    environment_config: 127.0.0.1:50000
    parallelism: 2
    checkpointing_interval: 10000
