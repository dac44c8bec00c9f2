"""Python runs this first in the processes that tests start."""

import gc

# Searching torch's modules for cycles while they load takes a tenth of a short job.
gc.set_threshold(100_000)
