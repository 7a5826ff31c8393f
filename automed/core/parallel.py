"""Order-preserving parallel maps over threads or processes, with progress bars."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from threading import Thread

import joblib

from automed.core.console import track_progress

# joblib applies the CPU affinity and the cgroup quota. Each thread may hold a large image.
THREAD_COUNT: int = min(joblib.cpu_count(), 16)
_MAX_CHUNK_SIZE = 32
_TARGET_CHUNK_SECONDS = 0.1  # Ctrl-C waits for the running chunks
# Amortises process start-up. It is independent of the process count: they start concurrently.
_MIN_ITEMS_FOR_PROCESSES = 5000


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    thread_count: int = 0,
) -> Iterator[Result]:
    """Yield `function(item)` in order, with a bounded number of buffered results.

    `description` labels the progress bar. `thread_count` 0 selects `THREAD_COUNT`.
    """
    results = _map_in_order(_create_thread_pool, thread_count or THREAD_COUNT, function, items)
    return iter(track_progress(results, len(items), description))


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> Iterator[Result]:
    """Like `map_in_threads`, for work that holds the GIL, such as decoding small images."""
    is_large = len(items) >= _MIN_ITEMS_FOR_PROCESSES
    if is_large and (process_count := min(THREAD_COUNT, joblib.effective_n_jobs(-1))) > 1:
        results = _map_in_order(_create_process_pool, process_count, function, items)
        return iter(track_progress(results, len(items), description))
    return map_in_threads(function, items, description)


def _map_in_order[Item, Result](
    create_pool: Callable[[int], AbstractContextManager[Executor]],
    worker_count: int,
    function: Callable[[Item], Result],
    items: Sequence[Item],
) -> Iterator[Result]:
    """Submit `items` in chunks that take about `_TARGET_CHUNK_SECONDS` each."""
    pending: deque[Future[list[Result]]] = deque()
    remaining_items = iter(items)
    completed_count, chunk_size = 0, 1
    start_time = time.perf_counter()
    with create_pool(worker_count) as pool:
        while chunk := list(islice(remaining_items, chunk_size)):
            pending.append(pool.submit(list, map(function, chunk)))
            if len(pending) > 2 * worker_count:
                results = pending.popleft().result()
                yield from results
                completed_count += len(results)
                worker_seconds = worker_count * (time.perf_counter() - start_time)
                target_size = math.ceil(completed_count / worker_seconds * _TARGET_CHUNK_SECONDS)
                chunk_size = min(target_size, _MAX_CHUNK_SIZE)
        while pending:
            yield from pending.popleft().result()


@contextmanager
def _create_thread_pool(worker_count: int) -> Iterator[Executor]:
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _create_process_pool(worker_count: int) -> AbstractContextManager[Executor]:
    """Use loky: unlike multiprocessing, it neither forks threads nor reimports `__main__`."""
    from joblib.externals.loky import ProcessPoolExecutor

    pool: Executor = ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(os.getpid(),)
    )
    return pool


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent exits or is killed."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
