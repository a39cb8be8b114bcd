"""The pieces of a dump or a verify. Each can be repeated, and needs no shuffle."""
