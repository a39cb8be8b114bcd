"""Measurements on real servers. docs/performance.md gives the methods and the figures."""
