"""What a metric is, and how metrics combine."""
