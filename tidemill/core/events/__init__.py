"""What goes by event time: windows, rules and expiry."""
