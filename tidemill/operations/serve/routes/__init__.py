"""Every route. Their docstrings and parameters make the OpenAPI page."""
