"""MySQL and MariaDB with no middleware: a consistent snapshot, and the binlog after it."""
