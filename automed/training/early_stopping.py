"""Early stopping on the validation loss."""

import math

from torch import Tensor

from automed.models.network import Network
from automed.training.checkpoint import ComponentState
from automed.training.context import WorkerContext
from automed.training.image_dataset import ImageDataset
from automed.training.inference import compute_validation_loss

_METADATA_KEY = "looks"  # frozen: it is stored in checkpoints


class EarlyStopping:
    """Validates once per epoch, and keeps a copy of the best weights. `patience` is in epochs."""

    def __init__(
        self, network: Network, val: ImageDataset, patience: int, context: WorkerContext
    ) -> None:
        self._network, self._val, self._patience, self._context = network, val, patience, context
        self._last_validated_epoch = 0
        self._best_loss, self._best_epochs = math.inf, 0.0
        self._best_weights: dict[str, Tensor] = {}

    def should_stop(self, epochs: float) -> bool:
        """Validate if a new epoch has ended, and return whether `patience` is exhausted."""
        if int(epochs) > self._last_validated_epoch:
            self._last_validated_epoch = int(epochs)
            self._validate_network(epochs)
        return self._last_validated_epoch - int(self._best_epochs) >= self._patience

    def restore_best_weights(self, epochs: float) -> float:
        """Validate once more, load the best weights, and return the epochs that produced them."""
        self._validate_network(epochs)
        self._network.load_state_dict(self._best_weights)
        return self._best_epochs

    def get_state(self) -> ComponentState:
        """Return the state to store in a checkpoint."""
        values = [self._last_validated_epoch, self._best_loss, self._best_epochs]
        return ComponentState({_METADATA_KEY: values}, self._best_weights)

    def restore_state(self, state: ComponentState) -> None:
        """Restore a result of `get_state`."""
        values = state.metadata[_METADATA_KEY]
        self._last_validated_epoch, self._best_loss, self._best_epochs = values
        self._best_weights = state.tensors

    def _validate_network(self, epochs: float) -> None:
        loss = compute_validation_loss(self._network, self._val, self._context)
        if loss < self._best_loss:
            self._best_loss, self._best_epochs = loss, epochs
            weights = self._network.state_dict()
            self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
