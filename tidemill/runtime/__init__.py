"""Runs dumps and streams: hands work to a container, and watches it through the store."""
