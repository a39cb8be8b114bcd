"""The data service and the console."""
