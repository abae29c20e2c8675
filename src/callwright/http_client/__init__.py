"""The HTTP client for hosted APIs and engines."""
