"""What happens by the clock: windows, rules, alerts and expiry."""
