"""The plots of an inspection page, as SVG.

Class names appear only in the page's legends, where HTML escaping applies.
"""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from automed.data.imaging.pixels import Pixels
from automed.reporting.html_rendering import PLOT_STYLE, get_class_color, render_svg
from automed.reporting.inspection.analysis import (
    Embedding2D,
    compute_channel_means,
    compute_embeddings_2d,
    compute_selection_size,
)
from automed.reporting.inspection.figure_cache import InspectionFigures

_CHANNEL_NAMES = {1: ["gray"], 3: ["red", "green", "blue"]}
_MAX_SCATTER_POINTS = 1000
_MAX_HISTOGRAM_CLASSES = 12


def plot_inspection_figures(
    thumbnails: Pixels, labels: NDArray[np.int64], class_count: int, channel_count: int
) -> InspectionFigures:
    """Plot channel distributions, channel correlations and 2D embeddings, colored by class.

    `thumbnails` is (images, height, width, channels), of which the first `channel_count` (1 or 3)
    are used. `labels` has the images' class indices.
    """
    means = compute_channel_means(thumbnails, channel_count)
    channel_names = _CHANNEL_NAMES[channel_count]
    means_by_class = [means[labels == label] for label in range(class_count)]
    channel_pairs = [(0, 1), (0, 2), (1, 2)] if channel_count == 3 else []
    with matplotlib.rc_context(PLOT_STYLE), np.errstate(invalid="ignore", divide="ignore"):  # type: ignore[arg-type]
        correlation = []
        if channel_pairs and len(means) > 1:
            correlation = np.atleast_2d(np.corrcoef(means.T)).tolist()
        return InspectionFigures(
            distributions=[
                _plot_channel_distribution(
                    name, [class_means[:, index] for class_means in means_by_class]
                )
                for index, name in enumerate(channel_names)
            ],
            scatters=[
                _plot_channel_scatter(
                    means[:, pair], labels, [channel_names[index] for index in pair]
                )
                for pair in channel_pairs
            ],
            correlation=[
                [None if np.isnan(value) else value for value in row] for row in correlation
            ],
            selection_size=compute_selection_size(labels),
            maps={
                embedding.title: _plot_embedding(embedding)
                for embedding in compute_embeddings_2d(thumbnails[..., :channel_count], labels)
            },
        )


def _plot_channel_distribution(channel_name: str, means_by_class: list[NDArray[np.float64]]) -> str:
    figure = Figure((3.6, 4))
    figure.subplots_adjust(left=0.14, right=0.96, top=0.97, bottom=0.11, hspace=0.08)
    box_axes, histogram_axes = figure.subplots(2, sharex=True)
    artists = box_axes.boxplot(
        means_by_class,
        orientation="horizontal",
        patch_artist=True,
        showfliers=False,
        widths=0.7,
        medianprops={"color": "black"},
    )
    for label, box in enumerate(artists["boxes"]):
        box.set_facecolor(get_class_color(label))
    box_axes.invert_yaxis()
    box_axes.set(ylabel="class")
    if len(means_by_class) > _MAX_HISTOGRAM_CLASSES:
        box_axes.set(yticks=[])
    bin_edges = np.histogram_bin_edges(np.concatenate(means_by_class), 24)
    labels_by_size = np.argsort([-len(values) for values in means_by_class]).tolist()
    for label in labels_by_size[:_MAX_HISTOGRAM_CLASSES]:
        values = means_by_class[label]
        proportions = np.histogram(values, bin_edges)[0] / max(1, len(values))
        histogram_axes.stairs(
            100 * proportions, bin_edges, color=get_class_color(label), linewidth=1.3
        )
    histogram_axes.set(xlabel=f"mean {channel_name} value per image", ylabel="% of the class")
    return render_svg(figure)


def _plot_channel_scatter(
    means: NDArray[np.float64], labels: NDArray[np.int64], channel_names: list[str]
) -> str:
    figure = Figure((3.6, 3.2))
    figure.subplots_adjust(left=0.16, right=0.96, top=0.97, bottom=0.14)
    indices = np.random.default_rng(0).permutation(len(means))[:_MAX_SCATTER_POINTS]
    axes = _draw_points(figure, means[indices], labels[indices])
    axes.set(xlabel=f"mean {channel_names[0]}", ylabel=f"mean {channel_names[1]}")
    return render_svg(figure)


def _plot_embedding(embedding: Embedding2D) -> str:
    figure = Figure((4.4, 3.4))
    figure.subplots_adjust(left=0.01, right=0.99, top=0.99, bottom=0.01)
    _draw_points(figure, embedding.points, embedding.labels).set_axis_off()
    return render_svg(figure)


def _draw_points(figure: Figure, points: NDArray[np.float64], labels: NDArray[np.int64]) -> Axes:
    axes = figure.subplots()
    for label in np.argsort(-np.bincount(labels)).tolist():  # the rarest class is drawn on top
        coordinates = points[labels == label].T
        axes.plot(
            *coordinates,
            "o",
            color=get_class_color(label),
            markersize=3.2,
            markeredgewidth=0,
            alpha=0.8,
        )
    return axes
