"""The built-in executors. docs/concepts/executors.md describes them."""
