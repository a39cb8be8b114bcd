"""Draft a job from a snapshot folder."""
