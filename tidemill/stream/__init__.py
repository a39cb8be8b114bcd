"""Keeping tables current from a feed of changes."""
