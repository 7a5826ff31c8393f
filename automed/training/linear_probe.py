"""Linear probes: a linear head on a frozen backbone. Features are extracted once for all folds."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from automed.models.network import Network
from automed.training.config import Precision
from automed.training.context import LOCAL_CONTEXT, WorkerContext
from automed.training.head_initialization import (
    compute_head_standardization,
    extract_head_inputs,
    load_head_parameters,
)
from automed.training.image_dataset import ImageDataset
from automed.training.linear import (
    LinearParameters,
    compute_cross_entropy,
    compute_sample_weights,
    fit_linear,
)

_PENALTIES = (3000, 1000, 300, 100, 30, 10, 3, 1)
_INITIAL_PENALTY_INDEX = 2
_WARM_START_ITERATIONS = 25  # a fit from zeros gets twice as many
_GRACE_SECONDS = 1  # after the deadline, in which other penalties are still tried
_CHUNK_SIZE = 256  # images between checks of the deadline
_MIN_TRAIN_IMAGES, _MAX_TRAIN_IMAGES = 512, 50_000

type TrainValPair = tuple[ImageDataset, ImageDataset]


class ProbeResult(NamedTuple):
    """The result of `fit_linear_probe`."""

    logits: list[Tensor]  # of each split's validation images
    epochs: float  # the fraction of the training images that was extracted before the deadline
    loss: float  # on the first split's training images


class _PenaltyCandidate(NamedTuple):
    validation_loss: float
    penalty_index: int
    heads: list[LinearParameters]  # one per split
    logits: list[Tensor]


def fit_linear_probe(
    network: Network,
    splits: Sequence[TrainValPair],
    class_balance: float,
    precision: Precision,
    deadline: float,
    refit: bool,
    context: WorkerContext = LOCAL_CONTEXT,
) -> ProbeResult:
    """Fit one head per split, with the L2 penalty that minimizes the pooled validation loss.

    The network gets the first split's head or, with `refit`, a head that is fitted on the
    validation images too. `deadline` is a `time.time()` of this process.
    """
    head = network.body.get_classifier()  # type: ignore[operator]
    images, features = _extract_until_deadline(network, splits, precision, deadline, context)
    labels = torch.from_numpy(images.labels).to(features.device)
    index_by_row = {row: index for index, row in enumerate(images.rows.tolist())}

    def get_feature_indices(subset: ImageDataset) -> list[int]:
        return [index_by_row[row] for row in subset.rows.tolist() if row in index_by_row]

    train_indices = [get_feature_indices(train) for train, _ in splits]
    val_indices = [get_feature_indices(val) for _, val in splits]
    mean, std = compute_head_standardization(head, features[train_indices[0]])
    features.sub_(mean).div_(std)

    def fit_head(
        indices: list[int] | slice, penalty_index: int, initial: LinearParameters | None
    ) -> LinearParameters:
        return fit_linear(
            features[indices],
            labels[indices],
            head.out_features,
            class_balance=class_balance,
            penalty=_PENALTIES[penalty_index],
            initial_parameters=initial,
            max_iterations=_WARM_START_ITERATIONS * (1 if initial else 2),
        )

    def evaluate_penalty(
        penalty_index: int, previous: _PenaltyCandidate | None
    ) -> _PenaltyCandidate:
        heads = [
            fit_head(indices, penalty_index, previous.heads[split_index] if previous else None)
            for split_index, indices in enumerate(train_indices)
        ]
        logits = [
            F.linear(features[indices], *parameters)
            for indices, parameters in zip(val_indices, heads, strict=True)
        ]
        targets = torch.cat([labels[indices] for indices in val_indices])
        sample_weights = compute_sample_weights(targets, class_balance)
        local_loss = compute_cross_entropy(torch.cat(logits), targets) @ sample_weights
        [loss] = context.distributed.broadcast_values(local_loss.item())
        return _PenaltyCandidate(loss, penalty_index, heads, logits)

    best = evaluate_penalty(_INITIAL_PENALTY_INDEX, None)
    for direction in (1, -1):  # hill climbing, in whichever direction lowers the loss
        while 0 <= best.penalty_index + direction < len(_PENALTIES):
            if not _is_before(deadline + _GRACE_SECONDS, context):
                break
            candidate = evaluate_penalty(best.penalty_index + direction, best)
            if candidate.validation_loss >= best.validation_loss:
                break
            best = candidate
        if best.penalty_index != _INITIAL_PENALTY_INDEX:
            break

    parameters, indices = best.heads[0], train_indices[0]
    train_loss = F.cross_entropy(F.linear(features[indices], *parameters), labels[indices]).item()
    if refit:
        parameters = fit_head(slice(None), best.penalty_index, parameters)
    load_head_parameters(head, *parameters, mean, std)
    return ProbeResult(best.logits, len(indices) / len(splits[0][0]), train_loss)


def _is_before(deadline: float, context: WorkerContext) -> bool:
    """Rank 0 decides for all ranks, whose clocks and deadlines may differ."""
    return bool(context.distributed.broadcast_values(time.time() < deadline)[0])


def _extract_until_deadline(
    network: Network,
    splits: Sequence[TrainValPair],
    precision: Precision,
    deadline: float,
    context: WorkerContext,
) -> tuple[ImageDataset, Tensor]:
    """Return images and their features: all validation images, then others until `deadline`."""
    val_subsets = [val for _, val in splits]
    train_subsets = [train.select_subset(_interleave_classes(train.labels)) for train, _ in splits]
    subsets = val_subsets + train_subsets
    rows = np.concatenate([subset.rows for subset in subsets])
    labels = np.concatenate([subset.labels for subset in subsets])
    first_indices = np.sort(np.unique(rows, return_index=True)[1])
    images = ImageDataset(subsets[0].file, rows[first_indices], labels[first_indices])
    val_count = int((first_indices < sum(map(len, val_subsets))).sum())

    chunks = []
    for start in range(0, min(len(images), val_count + _MAX_TRAIN_IMAGES), _CHUNK_SIZE):
        if start >= val_count + _MIN_TRAIN_IMAGES and not _is_before(deadline, context):
            break
        chunk = images.select_subset(np.arange(start, min(start + _CHUNK_SIZE, len(images))))
        chunks.append(extract_head_inputs(network, chunk, precision, context))
    features = torch.cat(chunks)
    return images.select_subset(np.arange(len(features))), features


def _interleave_classes(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return an order that can be truncated: it starts with every class, and favors rare ones."""
    permutation = np.random.default_rng(0).permutation(len(labels))
    sort_keys = np.empty(len(labels))
    for label in np.unique(labels):
        class_indices = permutation[labels[permutation] == label]
        sort_keys[class_indices] = np.arange(len(class_indices)) / math.sqrt(len(class_indices))
    return np.argsort(sort_keys, kind="stable")
