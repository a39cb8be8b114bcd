"""What Tidemill refuses. docs/concepts/input.md lists them."""

MAX_KEY_BYTES = 500  # LMDB takes 511, and a prefix goes first
MAX_RECORD_BYTES = 8 << 20  # HBase takes 10 MiB in a cell
MAX_LINE_BYTES = 64 << 10  # of a log that a pattern reads
MAX_NESTING = 100
MAX_GROUP_KEY_BYTES = 240  # escapes may double it in a row's key, beside the window's end
MAX_PERIODS = 120
"""Windows that one event may lie in."""
MAX_BASELINE = 400
"""Windows in a moving mean."""
MAX_BATCH_BYTES = 32 << 20
"""A batch ends early here, so that large records do not fill the memory."""

TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
MAX_IGNORED = 100
"""Undeclared columns, or tables, that a summary keeps the names of."""
