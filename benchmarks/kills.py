"""Kills a search with SIGKILL at random times, resumes it each time, and counts lost trials.

python benchmarks/kills.py --kills 20

Every fourth kill arrives during start-up, in the first 15 s of a command. The others arrive within
3 s after the command's first trial ends, when trials start and end continually.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tables import print_header, print_row

import automed

_SPACE_YAML = """
family: timm
settings:
  backbone: test_resnet
  pretrained: false
  resolution: 32
  epochs: 10
  lr: {log_uniform: [1e-4, 2e-2]}
"""
_RUN_NAME = "run"
_TRIAL_FILE_PATTERN = "trials/[0-9]*.json"
_MAX_STARTUP_DELAY_SECONDS = 15
_MAX_TRIAL_DELAY_SECONDS = 3


def read_finished_trials(run_directory: Path) -> dict[str, bytes]:
    """Return the file contents, by file name, of the trial records that are not `running`."""
    records = {file.name: file.read_bytes() for file in run_directory.glob(_TRIAL_FILE_PATTERN)}
    return {
        name: content
        for name, content in records.items()
        if json.loads(content)["state"] != "running"
    }


def kill_after_delay(
    process: psutil.Popen, during_startup: bool, rng: random.Random
) -> list[psutil.Process]:
    """Kill the search `process` after a random delay, and return its descendants at that time."""
    if during_startup:
        time.sleep(rng.uniform(0, _MAX_STARTUP_DELAY_SECONDS))
    else:
        next(line for line in process.stderr if line.startswith(b"trial "))
        time.sleep(rng.uniform(0, _MAX_TRIAL_DELAY_SECONDS))
    assert process.poll() is None, "The search finished before the kill. Raise --trials."
    descendants = process.children(recursive=True)
    process.kill()
    return descendants


def print_final_state(storage: str, descendants: list[psutil.Process]) -> None:
    """Export the run in `storage`. Print its trial counts, and how many `descendants` survive."""
    summary = automed.show(storage=storage)
    distinct_count = len({json.dumps(trial.params) for trial in summary.table})
    orphan_count = sum(
        process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in descendants
    )
    automed.export(storage=storage)
    print(
        f"\n{summary.state}: {summary.trials}, {distinct_count} distinct configurations, "
        f"{orphan_count} orphan processes"
    )


def main() -> None:
    """Print one row per kill, and one for the last command, which runs to completion."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--trials", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as storage:
        space_file, run_directory = Path(storage, "space.yaml"), Path(storage, _RUN_NAME)
        space_file.write_text(_SPACE_YAML)
        search_arguments = ["search", "--space", str(space_file), "--name", _RUN_NAME]
        search_arguments += ["--trials", str(options.trials)]
        original_records: dict[str, bytes] = {}
        lost_trials: set[str] = set()
        descendants: list[psutil.Process] = []

        print_header("kill", "after, s", "finished trials", "running", "lost or changed")
        for attempt in range(1, options.kills + 2):
            arguments = ["resume"] if (run_directory / "run.json").exists() else search_arguments
            command = [sys.executable, "-m", "automed", *arguments, "--storage", storage]
            process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            start_time = time.time()
            if attempt <= options.kills:
                descendants += kill_after_delay(process, attempt % 4 == 0, rng)
            else:
                process.communicate()
            exit_code = process.wait()
            elapsed_seconds = time.time() - start_time

            records = read_finished_trials(run_directory)
            lost_trials |= {
                name for name, content in original_records.items() if records.get(name) != content
            }
            original_records = records | original_records
            running_count = len(list(run_directory.glob(_TRIAL_FILE_PATTERN))) - len(records)
            print_row(
                str(attempt),
                f"{elapsed_seconds:.1f}" if exit_code else "(completed)",
                *map(str, (len(records), running_count, len(lost_trials))),
            )
        print_final_state(storage, descendants)


if __name__ == "__main__":
    main()
