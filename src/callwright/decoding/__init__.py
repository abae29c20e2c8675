"""Converts a request to a prompt and a grammar, and generated tokens to events, without I/O."""
