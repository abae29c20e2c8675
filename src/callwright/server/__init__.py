"""The HTTP server. `process` starts it, `app` assembles it, and `handlers` has the routes."""
