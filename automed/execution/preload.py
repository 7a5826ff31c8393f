"""Imported at startup by each worker of the private Ray cluster."""

import gc

from automed.core.gc_config import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)
