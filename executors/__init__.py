"""The built-in executors. docs/executors.md describes them."""
