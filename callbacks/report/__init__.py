"""`MetricReport`: gather in the pass, boil down to plain findings, draw at the end."""
