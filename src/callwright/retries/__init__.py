"""Generates a rejected turn again, and tells the model why it was rejected."""
