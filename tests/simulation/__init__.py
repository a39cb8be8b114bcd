"""A deterministic simulation of whole lives of a job. See docs/how-to/development.md."""
