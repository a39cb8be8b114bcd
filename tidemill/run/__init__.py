"""Handing work to a container, and watching it through the store."""
