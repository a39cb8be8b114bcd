"""Reads a job's YAML and modules into the model, and reports every mistake with its line."""
