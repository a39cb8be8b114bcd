"""Test executors and whole jobs in memory, with no server and no engine."""

from tidemill.testing.sandbox import Sandbox, run_executor

__all__ = ["Sandbox", "run_executor"]
