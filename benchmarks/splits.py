"""Loads data for the benchmarks that call the training loop directly."""

from automed.core.config import SearchConfig
from automed.data.dataset import Dataset, load_dataset
from automed.data.readers import read_source
from automed.tuning.training_splits import SplitProvider


def load_splits(source: str, resolution: int, seed_count: int = 1) -> tuple[Dataset, SplitProvider]:
    """Return the dataset of `source`, and its training splits for the seeds 0 to `seed_count` - 1.

    The images are stored at `resolution` pixels, or at their own size if that is smaller.
    """
    dataset = load_dataset(read_source(source), seed=0)
    summary = dataset.summary
    preprocessing = summary.create_preprocessing(min(summary.native_size, resolution))
    split_provider = SplitProvider.from_dataset(
        dataset,
        dataset.get_pixel_file(preprocessing),
        SearchConfig(repeats=seed_count),
        val_image_count=summary.splits["val"],
    )
    return dataset, split_provider
