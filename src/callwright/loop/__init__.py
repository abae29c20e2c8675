"""A bounded tool loop, for sync and async callers."""
