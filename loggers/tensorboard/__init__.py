"""The way to TensorBoard: `logger` encodes `events` and appends them to the run's file."""
