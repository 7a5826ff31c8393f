import pytest
import torch

from automed.training import device


@pytest.mark.parametrize(("bf16_seconds", "expected"), [(1, "bf16"), (3, "fp32")])
def test_autotuner_ignores_slow_first_step(monkeypatch, bf16_seconds, expected):
    clock_seconds = 0.0
    monkeypatch.setattr(device, "get_native_precisions", lambda _: ["fp32", "bf16"])
    monkeypatch.setattr(device, "read_synchronized_clock", lambda _: clock_seconds)
    autotuner = device.PrecisionAutotuner(torch.device("cpu"), None)
    for step_index in range(autotuner.step_count + 1):
        with autotuner.time_step() as precision:
            clock_seconds += {"fp32": 2, "bf16": bf16_seconds}[precision] + 100 * (step_index == 1)
    assert precision == expected
