"""What Tidemill refuses. docs/input.md lists them."""

MAX_KEY_BYTES = 500  # LMDB takes 511, and a prefix goes first
MAX_RECORD_BYTES = 8 << 20  # HBase takes 10 MiB in a cell
MAX_NESTING = 100
MAX_BATCH_BYTES = 32 << 20
"""A batch ends early here, so that large records do not fill the memory."""

TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
MAX_IGNORED = 100
"""Undeclared columns, or tables, that a summary keeps the names of."""
