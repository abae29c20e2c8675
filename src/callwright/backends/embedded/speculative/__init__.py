"""Speculative decoding. A rejected draft token costs time and never changes the output."""
