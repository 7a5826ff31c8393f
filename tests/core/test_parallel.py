"""The thread count, and the lifetime of worker processes."""

import os
import signal
import subprocess
import sys
from subprocess import PIPE

import joblib
import psutil
import pytest

CPU_AFFINITY = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
CGROUP_QUOTA = """
import builtins, io, os
os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: set(range(64))
path_exists, open_file, quota_file = os.path.exists, open, "/sys/fs/cgroup/cpu.max"
os.path.exists = lambda path: path == quota_file or path_exists(path)
builtins.open = lambda path, *arguments, **keywords: (
    io.StringIO("300000 100000") if path == quota_file else open_file(path, *arguments, **keywords)
)
"""
SLOW_MAP_SCRIPT = """
import contextlib, os, signal, time
from automed.core.parallel import map_in_processes
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
def report_pid(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(0.5)
with contextlib.suppress(KeyboardInterrupt):
    list(map_in_processes(report_pid, range(10**6), ""))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(
    ("setup", "expected"), [(CPU_AFFINITY, 1), (CGROUP_QUOTA, 3)], ids=["affinity", "cgroup"]
)
def test_thread_count_respects_cpu_limits(setup, expected):
    program = f"{setup}\nfrom automed.core.parallel import THREAD_COUNT; print(THREAD_COUNT)"
    assert int(subprocess.check_output([sys.executable, "-c", program])) == expected


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core")
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_worker_processes_exit_with_parent(signal_number):
    command = [sys.executable, "-uc", SLOW_MAP_SCRIPT]
    with psutil.Popen(command, stdout=PIPE, stderr=PIPE, start_new_session=True) as process:
        workers = set()
        while len(workers) < 2:
            workers.add(int(process.stdout.readline()))
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        # The pipes close only after every process that inherited them has exited.
        assert b"Traceback" not in process.communicate(timeout=12)[1]
    assert process.pid not in workers
