"""GPU detection, and device assignment under Ray. Only the tests marked `gpu` need hardware."""

import json
import os
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import automed
from automed.execution import LocalRayCluster
from automed.execution.resources import WorkerAllocation
from automed.execution.worker_task import WorkerTask
from automed.models.timm_model import TimmConfig
from automed.training.config import TrainingConfig
from automed.training.context import LOCAL_CONTEXT
from automed.training.device import get_default_device
from automed.training.gpu_check import check_gpus
from automed.training.loop import create_network, train_network
from tests.helpers import TINY_SPACE, create_demo_splits, needs_gpu

pytestmark = pytest.mark.slow

CUDA = [pytest.param("cuda", marks=needs_gpu)]
TINY_SETTINGS = {"backbone": "test_resnet", "pretrained": False, "resolution": 32, "epochs": 1}


def simulate_gpus(monkeypatch, *capabilities, init_error=None):
    def initialize():
        if init_error:
            raise init_error

    devices = [
        SimpleNamespace(name="Tesla", major=major, minor=minor, total_memory=2**34)
        for major, minor in capabilities
    ]
    monkeypatch.setattr(torch.cuda, "init", initialize)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])


@pytest.mark.parametrize(
    ("capabilities", "init_error", "cause"),
    [
        (
            [(8, 0)],
            RuntimeError("The NVIDIA driver is too old (found 11040)."),
            "driver is too old",
        ),
        ([(8, 0)], AssertionError("Torch not compiled with CUDA enabled"), "not compiled"),
        ([(7, 0)], None, r"GPU 0 \(Tesla\) has compute capability sm_70.*needs sm_75"),
        ([(9, 0), (6, 1)], None, "GPU 1 .* sm_61.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_unusable_gpu_is_refused_before_a_run_is_created(
    monkeypatch, tmp_path, capabilities, init_error, cause
):
    simulate_gpus(monkeypatch, *capabilities, init_error=init_error)
    with pytest.raises(automed.InputError, match=f"{cause}.*--gpus 0"):
        automed.train("timm_finetune", set=TINY_SETTINGS, storage=tmp_path)
    assert automed.runs(storage=tmp_path) == []


def test_gpus_0_trains_beside_an_unusable_gpu(monkeypatch, tmp_path):
    simulate_gpus(monkeypatch, (7, 0), init_error=RuntimeError("CUDA was initialized"))
    run = automed.train("timm_finetune", set=TINY_SETTINGS, gpus=0, storage=tmp_path)
    assert run.state == "finished"


@pytest.mark.parametrize("device", CUDA)
def test_usable_gpu_reports_its_memory(device):
    assert check_gpus() == torch.cuda.mem_get_info(device)[1]


def get_assignment():
    import ray

    return {
        "pid": os.getpid(),
        "gpu_ids": [str(gpu_id) for gpu_id in ray.get_gpu_ids()],
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "device": get_default_device().type,
    }


def search_with_assignments(monkeypatch, directory, **options):
    """Return the run, and the GPU assignment of each trial's actor."""
    from automed.execution import ray_tune

    class RecordingActor(ray_tune.TrialActor):
        def _start_task(self, task):
            assignment = get_assignment() | {"gpus": self.trial_resources.required_resources["GPU"]}
            Path(directory, f"assignment {task.name}.json").write_text(json.dumps(assignment))
            super()._start_task(task)

    monkeypatch.setattr(ray_tune, "TrialActor", RecordingActor)
    (directory / "space.yaml").write_text(TINY_SPACE)
    run = automed.search(directory / "space.yaml", set={"epochs": 1}, storage=directory, **options)
    assert run.trials["failed"] == 0
    return run, [json.loads(file.read_text()) for file in directory.glob("assignment*.json")]


@pytest.fixture
def logical_gpus(monkeypatch):
    """Two GPUs and four cores that exist only in Ray's accounting; workers compute on the CPU."""
    if torch.cuda.is_available():
        pytest.skip("workers would use this machine's GPUs")
    monkeypatch.setattr("automed.execution.base.check_gpus", lambda: 2**34)
    monkeypatch.setattr("automed.execution.local.joblib.cpu_count", lambda **_: 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")


def test_fractional_trials_are_spread_over_the_visible_gpus(logical_gpus, monkeypatch, tmp_path):
    _, assignments = search_with_assignments(monkeypatch, tmp_path, trials=3, gpus=0.5)
    assert [assignment["gpus"] for assignment in assignments] == [0.5] * 3
    assert all(
        [assignment["visible_devices"]] == assignment["gpu_ids"] for assignment in assignments
    )
    trial_counts = Counter(assignment["visible_devices"] for assignment in assignments)
    assert set(trial_counts) == {"5", "7"} and max(trial_counts.values()) == 2


@pytest.mark.parametrize("device", CUDA)
def test_fractional_trials_train_on_one_gpu(device, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    run, assignments = search_with_assignments(monkeypatch, tmp_path, trials=4, gpus=0.25)
    assert [(assignment["device"], assignment["gpus"]) for assignment in assignments] == [
        (device, 0.25)
    ] * 4
    assert len({assignment["pid"] for assignment in assignments}) == 4
    assert run.state == "finished"


def gather_assignments(context):
    yield context.distributed.all_gather([get_assignment()])


def use_gloo(monkeypatch):
    """NCCL needs a physical GPU for each worker."""
    from automed.execution import ray_train

    config_class = ray_train.BoundTorchConfig
    monkeypatch.setattr(ray_train, "BoundTorchConfig", lambda backend: config_class(backend="gloo"))


def test_each_distributed_worker_gets_its_own_gpu(logical_gpus, monkeypatch, tmp_path):
    with LocalRayCluster(cpu_count=2, gpu_count=2).connect_driver(tmp_path / "ray.log"):
        use_gloo(monkeypatch)
        workers = WorkerAllocation(1, cpus_per_worker=1, gpus_per_worker=1, world_size=2)
        [assignments] = WorkerTask(gather_assignments, workers, "assignment").run_distributed()
    assert sorted(assignment["gpu_ids"] for assignment in assignments) == [["5"], ["7"]]


def train_weights(images, context):
    config = TimmConfig(backbone="test_convnext", pretrained=False)
    network = create_network(config, 3, 32, get_default_device(), seed=0, context=context)
    training_config = TrainingConfig(epochs=1, optimizer="sgd", lr=0.01, precision="fp32")
    list(train_network(network, training_config, images, seed=0, context=context))
    yield (
        get_default_device().type,
        {name: value.cpu() for name, value in network.state_dict().items()},
    )


def sum_over_nccl():
    value = torch.full((1,), 3.0, device="cuda")
    torch.distributed.all_reduce(value)
    yield value.item(), torch.distributed.get_backend()


@pytest.mark.parametrize("device", CUDA)
def test_two_workers_on_a_gpu_match_one_and_nccl_starts(device, monkeypatch, tmp_path):
    job = partial(train_weights, create_demo_splits(tmp_path)[0])
    with LocalRayCluster(cpu_count=2, gpu_count=1).connect_driver(tmp_path / "ray.log"):
        from automed.execution.ray_train import stream_distributed

        one_worker = WorkerAllocation(1, cpus_per_worker=1, gpus_per_worker=1)
        [(total, backend)] = stream_distributed(sum_over_nccl, "nccl", one_worker)
        use_gloo(monkeypatch)
        two_workers = WorkerAllocation(1, cpus_per_worker=1, gpus_per_worker=0.5, world_size=2)
        [actual] = WorkerTask(job, two_workers, "two").run_distributed()
    assert total == 3 and "nccl" in backend
    [expected] = job(LOCAL_CONTEXT)
    assert actual[0] == expected[0] == device
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=0)
