"""Test executors and whole jobs in memory, with no server and no engine."""

from tidemill.testing.parity import check_parity
from tidemill.testing.sandbox import Sandbox, run_executor

__all__ = ["Sandbox", "check_parity", "run_executor"]
