"""Turns one message or line into changes, whichever connector brought it."""
