"""Real servers for tests, benchmarks and trying Tidemill out. See docs/how-to/development.md."""
