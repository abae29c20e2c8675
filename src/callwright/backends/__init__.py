"""Where turns come from: the embedded model, an engine, or a hosted API."""
