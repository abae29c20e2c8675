"""The request log, Prometheus metrics and trace files."""
