"""Snapshot folders, here or on HDFS, and local files of changes or events."""
