"""Measurements on real servers. docs/concepts/performance.md gives the methods and the figures."""
