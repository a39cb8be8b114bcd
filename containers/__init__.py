"""Containers: each puts sessions inside one engine."""
