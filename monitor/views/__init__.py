"""Renderers of `results.Snapshot`: Prometheus metrics, JSON, text and HTML."""
