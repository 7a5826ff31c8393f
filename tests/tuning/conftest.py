import pytest

from tests.tuning.simulation import Simulation


@pytest.fixture
def simulation(tmp_path):
    return Simulation(tmp_path)
