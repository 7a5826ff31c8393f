"""Garbage collector tuning. By default it rescans large libraries repeatedly during import."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

GC_THRESHOLD = 200_000  # allocations between collections


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Set the first-generation threshold to `GC_THRESHOLD` inside the block or function."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
