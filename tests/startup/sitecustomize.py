"""Python runs this first in the processes that tests start."""

import gc
import sys

# Searching torch's modules for cycles while they load takes a tenth of a short job.
gc.set_threshold(100_000)


def _can_wait(importer, name, fromlist):
    """Lightning loads torchmetrics, which loads transformers: a fifth of a short job."""
    return str(importer).startswith("torchmetrics") and name == "transformers"


if sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(_can_wait)
    sys.set_lazy_imports("all")
