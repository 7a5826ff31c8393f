"""A sampling profiler that starts in every Python process with this directory on PYTHONPATH.

It appends a line "STACK SECONDS" to $STACKS_FILE for each thread that is executing automed's code.
py-spy is no alternative: it cannot read Ray's workers if it attaches while they start.
"""

import os
import sys
import threading
import time
from traceback import walk_stack

_SAMPLE_INTERVAL_SECONDS = 0.2


def _format_stacks() -> list[str]:
    """Return the stack of each other thread, as text.

    No frame object outlives this call, because freeing another thread's tensors at interpreter
    exit would abort the process.
    """
    return [
        ";".join(
            f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
            for frame, _ in walk_stack(top_frame)
        )
        for thread_id, top_frame in sys._current_frames().items()
        if thread_id != threading.get_ident()
    ]


def _sample_stacks() -> None:
    with open(os.environ["STACKS_FILE"], "a", buffering=1) as file:
        while True:
            start_time = time.perf_counter()
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            for stack in _format_stacks():
                if "/automed/" in stack:
                    file.write(f"{stack} {time.perf_counter() - start_time}\n")


threading.Thread(target=_sample_stacks, daemon=True).start()
