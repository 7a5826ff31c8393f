"""Selection of the executor for a run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from automed.core.config import SearchConfig
from automed.execution.base import Executor
from automed.execution.connection import connect_cluster
from automed.execution.local import LocalExecutor


@contextmanager
def open_executor(options: SearchConfig, address: str | None) -> Iterator[Executor]:
    """Yield an executor for the Ray cluster at `address`, or for this machine if it is None."""
    if address is None:
        with closing(LocalExecutor(options)) as executor:
            yield executor
    else:
        with connect_cluster(address) as scratch_directory:
            from automed.execution.ray_executor import RayExecutor

            yield RayExecutor(options, scratch_directory)
