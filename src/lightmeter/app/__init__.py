"""`lightmeter train`: a Hydra app for the examples, and for any `_target_` of your own."""
