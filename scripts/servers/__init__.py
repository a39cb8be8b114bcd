"""Real servers for tests, benchmarks and trying Tidemill out. See docs/development.md."""
