"""Test executors, whole jobs and connectors, with no server and no engine."""

from tidemill.testing.laws import check_sink, check_source
from tidemill.testing.parity import check_parity
from tidemill.testing.sandbox import Sandbox, run_executor

__all__ = ["Sandbox", "check_parity", "check_sink", "check_source", "run_executor"]
