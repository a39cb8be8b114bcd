"""Compare the tables with what the mirrors, or a snapshot, say that they should hold."""
