"""Accumulation over batches, ranks and restarts."""
