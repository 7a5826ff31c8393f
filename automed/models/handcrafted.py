"""CNMP's 17 handcrafted features, batched, using only operators that ONNX supports."""

import torch
from torch import Tensor

HANDCRAFTED_FEATURE_COUNT = 17
_GRAY_LEVEL_COUNT = 16


def compute_handcrafted_features(pixels: Tensor) -> Tensor:
    """Map uint8 (batch, height, width, 1 or 3) to (batch, 17): 8 texture and 9 color features."""
    rgb = pixels.expand(-1, -1, -1, 3)
    texture = _compute_texture_features(rgb.long())
    return torch.cat([texture, _compute_color_moments(rgb.float() / 255)], dim=1)


def _compute_texture_features(rgb: Tensor) -> Tensor:
    """Return the mean and standard deviation, over four angles, of four GLCM statistics."""
    luma = 299 * rgb[..., 0] + 587 * rgb[..., 1] + 114 * rgb[..., 2]
    gray_levels = torch.div(luma, 1000 * 256 // _GRAY_LEVEL_COUNT, rounding_mode="floor")
    neighbor_pairs = [  # at 0, 45, 90 and 135 degrees
        (gray_levels[:, :, :-1], gray_levels[:, :, 1:]),
        (gray_levels[:, 1:, :-1], gray_levels[:, :-1, 1:]),
        (gray_levels[:, :-1], gray_levels[:, 1:]),
        (gray_levels[:, :-1, :-1], gray_levels[:, 1:, 1:]),
    ]
    matrices = torch.stack([_compute_cooccurrence_matrix(*pair) for pair in neighbor_pairs], dim=1)

    def compute_expectation(values: Tensor) -> Tensor:
        return (values * matrices).sum(dim=(2, 3), keepdim=True)

    levels = torch.arange(_GRAY_LEVEL_COUNT, dtype=torch.float32, device=rgb.device)
    row, column = levels.view(-1, 1), levels.view(1, -1)
    mean = compute_expectation(row)  # the matrices are symmetric, so this is also the column mean
    variance = compute_expectation((row - mean) ** 2)
    covariance = compute_expectation((row - mean) * (column - mean))
    statistics = [
        compute_expectation(matrices),  # angular second moment
        -compute_expectation(matrices.clamp(min=1e-12).log()),  # entropy
        compute_expectation((row - column) ** 2),  # contrast
        torch.where(variance > 1e-9, covariance / variance.clamp(min=1e-9), 1.0),  # correlation
    ]
    by_angle = torch.stack(statistics, dim=1).flatten(2)
    summaries = [by_angle.mean(dim=2), _compute_central_moment(by_angle, 2).sqrt()]
    return torch.stack(summaries, dim=2).flatten(1)


def _compute_cooccurrence_matrix(levels: Tensor, neighbor_levels: Tensor) -> Tensor:
    """Return the symmetric, normalized gray-level co-occurrence matrix (GLCM) of each image."""
    pair_indices = (levels * _GRAY_LEVEL_COUNT + neighbor_levels).flatten(1)
    zeros = torch.zeros(pair_indices.shape[0], _GRAY_LEVEL_COUNT**2, device=pair_indices.device)
    counts = zeros.scatter_add(1, pair_indices, torch.ones_like(pair_indices, dtype=torch.float32))
    counts = counts.view(-1, _GRAY_LEVEL_COUNT, _GRAY_LEVEL_COUNT)
    return (counts + counts.transpose(1, 2)) / (2 * counts.sum(dim=(1, 2), keepdim=True))


def _compute_color_moments(rgb: Tensor) -> Tensor:
    """Return each channel's mean, standard deviation and cube root of the third moment."""
    # In double precision: the cube root amplifies rounding errors if the skew is near zero.
    values = rgb.flatten(1, 2).transpose(1, 2).double()
    third_moment = _compute_central_moment(values, 3).float()
    skew = third_moment.sign() * third_moment.abs() ** (1 / 3)
    moments = [values.mean(dim=2).float(), _compute_central_moment(values, 2).float().sqrt(), skew]
    return torch.stack(moments, dim=2).flatten(1)


def _compute_central_moment(values: Tensor, order: int) -> Tensor:
    return ((values - values.mean(dim=2, keepdim=True)) ** order).mean(dim=2)
