"""Servers and mocks that tests and benchmarks share. All listen on loopback only."""
