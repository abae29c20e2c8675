"""Databases for stored responses. Nothing in this package depends on HTTP."""
