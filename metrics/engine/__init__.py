"""From a batch, as a caller passes it, to the state of each statistic."""
