"""Linear classifiers on fixed features, solved in one full batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

LossFunction = Callable[[Tensor, Tensor], Tensor]  # maps scores and labels to a loss per row
LinearParameters = tuple[Tensor, Tensor]  # the weight and the bias


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of each row, for logits with the shape (rows, classes)."""
    return F.cross_entropy(logits, labels, reduction="none")


def compute_squared_hinge(scores: Tensor, labels: Tensor) -> Tensor:
    """Return each row's loss on the margins between its class and every other, as in an SVM."""
    return F.multi_margin_loss(scores, labels, p=2, reduction="none") * scores.shape[1]


def compute_sample_weights(labels: Tensor, class_balance: float) -> Tensor:
    """Return row weights that sum to 1 and match the sampling of `sample_balanced_batches`."""
    weights = labels.bincount()[labels].float() ** -class_balance
    return weights / weights.sum()


def compute_standardization(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column means and smoothed stds, which do not amplify a near-constant feature."""
    std = features.std(dim=0)
    return features.mean(dim=0), std + 0.1 * std.mean() + 1e-6


@torch.enable_grad()
def fit_linear(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    *,
    class_balance: float,
    penalty: float,
    loss: LossFunction = compute_cross_entropy,
    initial_parameters: LinearParameters | None = None,
    max_iterations: int = 50,
) -> LinearParameters:
    """Fit by L-BFGS. `penalty` multiplies the squared weights, like scikit-learn's 1 / C."""
    sample_weights = compute_sample_weights(labels, class_balance)
    zeros = features.new_zeros(class_count, features.shape[1]), features.new_zeros(class_count)
    weight, bias = (tensor.clone().requires_grad_() for tensor in initial_parameters or zeros)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=max_iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        solver.zero_grad()
        data_loss = loss(F.linear(features, weight, bias), labels) @ sample_weights
        total_loss = data_loss + penalty / 2 * weight.square().sum() / len(labels)
        total_loss.backward()
        return total_loss

    solver.step(compute_objective)
    return weight.detach(), bias.detach()
