"""Skew this Python's clock by the seconds in a file. Network namespaces share the machine's."""

import os
import threading
import time
from pathlib import Path

true_time_ns, skew_ns = time.time_ns, 0


def follow() -> None:
    global skew_ns
    while True:
        skew_ns = int(Path(os.environ["SKEW_FILE"]).read_text()) * 10**9
        time.sleep(0.2)


threading.Thread(target=follow, daemon=True).start()
time.time_ns = lambda: true_time_ns() + skew_ns
time.time = lambda: time.time_ns() / 10**9
