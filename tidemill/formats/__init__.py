"""Snapshot files and change messages."""
