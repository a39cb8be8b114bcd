"""How rows are written so that parity holds. docs/protocol.md gives the rules and why."""
