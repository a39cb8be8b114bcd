"""PostgreSQL with no middleware: a snapshot by ranges of keys, and a slot of pgoutput after it."""
