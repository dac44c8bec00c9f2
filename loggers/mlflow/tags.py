"""The tags that lightmeter keeps on a run."""

JOURNALS = "lightmeter.journals"
"""The keys of the journals that write the run: how it is found again without its id."""
RESUMED_AT = "lightmeter.resumed_at_steps"
BRANCHED_FROM = "lightmeter.branched_from"
BRANCHED_AT = "lightmeter.branched_at_step"
FINISHED_AT = "lightmeter.finished_at_global_step"
