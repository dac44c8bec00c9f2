"""Exact metrics and fault-tolerant experiment tracking for Lightning, chosen in YAML."""
