import numpy as np

from automed.training.config import TrainingConfig
from automed.training.inference import calibrate_network, predict_probabilities
from tests.training.helpers import run_training


def test_calibration_corrects_overconfidence_and_sets_temperature(train_images, val_images):
    network, _ = run_training(train_images, TrainingConfig(epochs=4, lr=5e-3, precision="fp32"))
    calibrated = []
    for _ in range(2):
        network.body.fc.weight.data *= 4
        network.body.fc.bias.data *= 4
        calibrated.append(calibrate_network(network, val_images))
    assert network.temperature > 4
    np.testing.assert_allclose(*calibrated, atol=0.02)
    np.testing.assert_allclose(predict_probabilities(network, val_images), calibrated[1], atol=1e-6)
