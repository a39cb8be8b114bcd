"""Prometheus, which scrapes `tidemill serve`, and VictoriaMetrics, which takes OpenTSDB puts."""

from .process import HOST, Process, program

PROMETHEUS = Process("metrics", "prometheus", 9091)  # HBase's gateway has its usual port
VICTORIA = Process("metrics", "victoria", 8428)
PROCESSES = PROMETHEUS, VICTORIA
OPENTSDB_PORT, SERVE_PORT = 4242, 8470

SCRAPING = f"""
global: {{scrape_interval: 2s}}
scrape_configs:
  - {{job_name: tidemill, static_configs: [{{targets: ["{HOST}:{SERVE_PORT}"]}}]}}
"""


def start() -> None:
    (PROMETHEUS.folder / "prometheus.yml").write_text(SCRAPING)
    PROMETHEUS.start(
        [
            program("prometheus", "prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=prometheus",
            f"--web.listen-address={HOST}:{PROMETHEUS.port}",
        ]
    )
    VICTORIA.start(
        [
            program("victoria-metrics", "victoria-metrics"),
            "-storageDataPath=victoria",
            f"-httpListenAddr={HOST}:{VICTORIA.port}",
            f"-opentsdbHTTPListenAddr={HOST}:{OPENTSDB_PORT}",
            "-search.latencyOffset=1s",
        ]
    )
