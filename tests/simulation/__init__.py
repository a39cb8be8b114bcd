"""A deterministic simulation of whole lives of a job. docs/development.md says how to use it."""
