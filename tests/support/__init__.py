"""What tests and benchmarks share. No test file imports another."""
