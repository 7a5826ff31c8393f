"""Runs that are stopped, killed, extended, or lose their storage."""

import errno
import json
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import automed
from automed import InputError
from automed.core.errors import ServiceUnavailableError
from automed.run_store import lease
from automed.run_store.heartbeat import Heartbeat
from automed.run_store.store import RunStore
from automed.storage import S3Storage, open_storage
from automed.tuning.controller import SearchController
from tests.helpers import (
    IMAGE_NAMES,
    ROOT,
    assert_predictions_match_run,
    build_cli_command,
    has_exited,
    wait_for_exit,
    wait_until,
    write_images,
)
from tests.tuning.test_portfolio_strategy import SMALL_PORTFOLIO

pytestmark = pytest.mark.slow

TINY_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "resolution": 32,
    "precision": "fp32",
}
FAILING_SPACE = """
family: timm
settings:
  backbone: test_resnet
  pretrained: false
  resolution: 32
  lr: {choice: [1e30, 1e-3, 2e-3]}
  epochs: {choice: [1, 1e6]}
first: [{lr: 1e30}, {lr: 1e-3}, {lr: 2e-3, epochs: 1e6}]
"""


def read_checkpoint_step(run_directory, trial):
    from automed.training.checkpoint import CheckpointManager

    saved = CheckpointManager.from_file(
        run_directory.get_checkpoint_file(f"trial{trial}"), False
    ).load_checkpoint()
    return saved["descent"].metadata["position"][0] if saved else 0


def join_command_lines(processes):
    return " ".join(word for each in processes if not has_exited(each) for word in each.cmdline())


def test_search_survives_worker_kill_driver_kill_and_sigterm(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOMED_CHECKPOINT_SECONDS", "0.5")
    (tmp_path / "risky.yaml").write_text(FAILING_SPACE)
    storage = tmp_path / "my runs"
    run_directory = RunStore(storage).create_run("risky", "")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def list_descendants(process):
        return psutil.Process(process.pid).children(recursive=True)

    arguments = ["--space", tmp_path / "risky.yaml", "--trials", 3, "--name", "risky"]
    with subprocess.Popen(
        build_cli_command("search", *arguments, "--storage", storage), **pipes
    ) as search:
        try:
            wait_until(
                lambda: (
                    read_checkpoint_step(run_directory, 3)
                    and len(run_directory.read_trials()[0].history) == 4
                )
            )
            with pytest.raises(InputError, match=f"being written by process {search.pid} on"):
                automed.resume(storage=storage)
            [worker] = [
                p for p in list_descendants(search) if "risky trial3" in " ".join(p.cmdline())
            ]
            worker.kill()
            wait_until(lambda: "Trial 3: its worker died" in run_directory.log_file.read_text())
            step = read_checkpoint_step(run_directory, 3)
            assert wait_until(lambda: read_checkpoint_step(run_directory, 3) - step) > 0
            children = list_descendants(search)
            ray_directory = Path(re.search(r"--temp_dir=(\S+)", join_command_lines(children))[1])
            assert ray_directory.exists()
        finally:
            search.kill()
    assert wait_for_exit(children, 20) == [] and not ray_directory.exists()
    ended = {n: (run_directory.path / f"trials/{n}.json").read_bytes() for n in (1, 2)}
    assert b"DivergedError" in ended[1] and b"DivergedError" in run_directory.log_file.read_bytes()

    with subprocess.Popen(build_cli_command("resume", "--storage", storage), **pipes) as resumed:
        try:
            next(line for line in resumed.stderr if "Dashboard" in line)
            step = read_checkpoint_step(run_directory, 3)
            assert wait_until(lambda: read_checkpoint_step(run_directory, 3) - step) > 0
            children = list_descendants(resumed)
        finally:
            resumed.send_signal(signal.SIGTERM)
        stdout, stderr = resumed.communicate(timeout=60)
    assert (resumed.returncode, stdout, "Traceback" in stderr) == (130, "", False)
    advice = shlex.split(stderr.rpartition("Resume with: ")[2])
    assert advice == ["automed", "resume", "risky", "--storage", str(storage)]
    assert wait_for_exit(children, 2) == []

    assert ended == {n: (run_directory.path / f"trials/{n}.json").read_bytes() for n in (1, 2)}
    run = automed.show(storage=storage)
    assert (run.state, run.best.trial, run.test, len(run.table)) == ("stopped", 2, None, 3)
    assert automed.export(storage=storage)[0].manifest.trial == 2


def interrupt_at_trial(monkeypatch, interrupted_id):
    """Raise one KeyboardInterrupt, just before the end of that trial is recorded."""
    handle_event, interrupts = SearchController.handle_event, [KeyboardInterrupt()]

    def handle_or_interrupt(controller, trial_id, event):
        if trial_id == interrupted_id and event.is_final and interrupts:
            raise interrupts.pop()
        return handle_event(controller, trial_id, event)

    monkeypatch.setattr(SearchController, "handle_event", handle_or_interrupt)


@pytest.mark.parametrize("location", ["s3"], indirect=True)
def test_portfolio_resumes_on_another_machine_and_extends(tmp_path, location, monkeypatch, capsys):
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    options = {"time": 80, "trials": 2, "set": {"epochs": 1}, "name": "run", "storage": location}
    interrupt_at_trial(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        automed.search(tmp_path / "space.yaml", **options)
    assert f"automed resume run --storage {location}" in capsys.readouterr().err
    monkeypatch.setenv("AUTOMED_CACHE", str(tmp_path / "another machine"))
    stopped = automed.show(storage=location)
    assert (stopped.state, stopped.trials["complete"]) == ("stopped", 1)

    run = automed.resume(storage=location)
    assert (run.state, run.trials["complete"], len(run.table)) == ("finished", 2, 2)
    assert stopped.table[0] in run.table
    assert automed.resume(storage=location) == run

    extended = automed.resume(trials=1, time=80, storage=location)
    assert len({row.params["backbone"] for row in extended.table}) == 3
    assert extended.best.val.auc >= run.best.val.auc and extended.seconds > run.seconds
    [(bundle, manifest)] = automed.export(storage=location)
    assert bundle == f"{location}/run/bundles/best" and manifest.test == extended.test
    stored = open_storage(extended.folder)
    (tmp_path / "predictions.csv").write_bytes(stored.read_bytes("predictions.csv"))
    assert_predictions_match_run(bundle, tmp_path, ["test"])
    assert not (stored / "checkpoints").list_names()
    assert len([name for name in (stored / "weights").list_names() if "final" in name]) == 1


def test_more_time_trains_finished_model_further(tmp_path, monkeypatch):
    monkeypatch.setattr("automed.tuning.strategies.compare.plan.ComparePlan.max_epochs", 4)
    first = automed.train(
        "timm_finetune", time=100, set=TINY_SETTINGS | {"lr": 3e-3}, storage=tmp_path
    )
    with pytest.raises(InputError, match="trains one configuration"):
        automed.resume(trials=1, storage=tmp_path)
    [earlier] = automed.export(to=tmp_path / "earlier", storage=tmp_path)
    run = automed.resume(time=100, storage=tmp_path)
    assert RunStore(tmp_path).find_source_run(run.run, earlier.manifest.val)
    assert run.best.epochs == pytest.approx(first.best.epochs + 4, abs=0.1)
    assert run.notes == ["The run has now scored 2 models on its test split."]
    assert_predictions_match_run(automed.export(storage=tmp_path)[0].location, Path(run.folder))


def test_resume_rejects_changed_data_and_accepts_moved_data(tmp_path, monkeypatch):
    data = tmp_path / "data"
    write_images(data, [*IMAGE_NAMES, "a/=x.png"])
    interrupt_at_trial(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        automed.train("timm_finetune", data, set=TINY_SETTINGS | {"epochs": 1}, storage=tmp_path)
    changes = {
        "Missing: a/3.png": lambda copy: (copy / "a/3.png").unlink(),
        "New: b/more.png": lambda copy: write_images(copy, ["b/more.png"], (9, 9)),
        "With other content: b/4.png": lambda copy: write_images(copy, ["b/4.png"], (9, 9)),
    }
    for number, (message, change) in enumerate(changes.items()):
        change(copy := shutil.copytree(data, tmp_path / f"copy{number}"))
        with pytest.raises(InputError, match=f"has changed since the run .*{message}"):
            automed.resume(data=copy, storage=tmp_path)
    moved = data.rename(tmp_path / "moved")
    assert automed.resume(data=moved, storage=tmp_path).state == "finished"


def test_resume_of_old_format_suggests_train_from(tmp_path):
    oldest = shutil.copytree(min((ROOT / "tests/samples").iterdir()), tmp_path / "sample")
    with pytest.raises(InputError, match="automed train --from run"):
        automed.resume("run", trials=1, storage=oldest)


@pytest.mark.parametrize("failure_count", [2, 1000])
def test_storage_failure_is_retried_then_leaves_resumable_run(location, monkeypatch, failure_count):
    from automed.storage import atomic_files

    failures, upload, write_atomically = [], S3Storage.upload_stream, atomic_files.write_atomically

    def fail_on_weights(name, error):
        if "weights" in name and len(failures) < failure_count:
            failures.append(name)
            raise error

    def upload_or_fail(storage, name, *rest, **options):
        fail_on_weights(name, InputError("Could not connect"))
        upload(storage, name, *rest, **options)

    def write_to_full_disk(path):
        fail_on_weights(path.parent.name, OSError(errno.ENOSPC, "No space left on device"))
        return write_atomically(path)

    monkeypatch.setattr(atomic_files, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    if "://" in location:
        monkeypatch.setattr(S3Storage, "upload_stream", upload_or_fail)
    else:
        monkeypatch.setattr(atomic_files, "write_atomically", write_to_full_disk)
    options = {"set": TINY_SETTINGS | {"epochs": 1}, "name": "run", "storage": location}
    if failure_count < 4:
        run = automed.train("timm_finetune", **options)
    else:
        with pytest.raises(
            ServiceUnavailableError, match=r"4 attempts: (No space|Could not).*automed resume run"
        ):
            automed.train("timm_finetune", **options)
        failure_count = 0
        counts = automed.show(storage=location).trials
        assert (counts["interrupted"], counts["failed"]) == (1, 0)
        if "://" in location:  # the working copy has the trial, so it is not trained again
            monkeypatch.setattr("automed.tuning.worker._train_fits", None)
        run = automed.resume(storage=location)
    assert (run.state, run.trials["complete"], len(run.table)) == ("finished", 1, 1)
    assert failures and automed.export(storage=location)


def test_s3_run_has_one_writer_until_lease_expires(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("automed.run_store.heartbeat.HEARTBEAT_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 3)
    remote = open_storage(f"{bucket}/run")

    def open_writer_on(name):
        monkeypatch.setenv("AUTOMED_CACHE", str(tmp_path / name))
        return RunStore(bucket).create_run("run", "").open_writer(is_new=False)

    with open_writer_on("first"):
        for machine in ("first", "second"):
            with (
                pytest.raises(InputError, match="being written by process"),
                open_writer_on(machine),
            ):
                pass
    assert lease.get_lease_holder(remote) is None

    killed = Heartbeat(host="elsewhere", seconds_left=7).model_dump_json().encode()
    assert remote.compare_and_swap("writer.json", killed, remote.read_versioned("writer.json"))
    assert lease.get_lease_holder(remote).host == "elsewhere"
    with open_writer_on("second") as writer:
        assert writer.timer.previous_heartbeat.seconds_left == 7
        wait_until(
            lambda: remote.compare_and_swap(
                "writer.json", killed, remote.read_versioned("writer.json")
            )
        )
        time.sleep(0.5)
        with pytest.raises(automed.AutomedError, match="on elsewhere has taken over"):
            writer.write_heartbeat()
    assert json.loads(remote.read_bytes("writer.json"))["host"] == "elsewhere"
