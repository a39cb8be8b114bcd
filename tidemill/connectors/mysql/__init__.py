"""MySQL and MariaDB with no middleware: a snapshot by ranges of keys, and the binlog after it."""
