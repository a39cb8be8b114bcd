"""The write path, which starts in `writer`, and the `Source` and `Sink` contracts."""
