"""Validates each turn against the contract before a client can act on it."""
