"""Derives, from an upstream's 400 or 422, the rules that make it accept a request.

This package does no I/O. `wrappers.learning` sends the adjusted requests.
"""
