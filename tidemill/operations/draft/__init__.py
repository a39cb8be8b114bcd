"""Drafts a job from a snapshot folder."""
