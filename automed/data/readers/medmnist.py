"""Reads MedMNIST v2 and MedMNIST+ (Yang et al., Scientific Data 2023) by name."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace
from importlib import resources
from pathlib import Path

from automed.core.console import DownloadProgressBar, logger
from automed.core.errors import AutomedError, InputError, describe_error, suggest_name
from automed.data.readers.npz import read_npz
from automed.data.source_index import SourceIndex

MEDMNIST_PREFIX = "medmnist:"
_DEFAULT_BASE_URL = "https://zenodo.org/records/10519652/files"
_DEFAULT_IMAGE_SIZE = "28"


def read_medmnist(source: str, test_only: bool = False) -> SourceIndex:
    """Read `medmnist:NAME[:SIZE]`, downloading it unless it is in `~/.medmnist`.

    `test_only` omits the training and validation splits.
    """
    name, _, image_size = source.lower().removeprefix(MEDMNIST_PREFIX).partition(":")
    name = name if "mnist" in name else f"{name}mnist"
    image_size = image_size or _DEFAULT_IMAGE_SIZE
    catalog = json.loads(resources.files(__package__).joinpath("medmnist.json").read_bytes())
    if name == "chestmnist" or name.endswith("3d"):
        reason = "contains volumes" if name.endswith("3d") else "is multi-label"
        raise InputError(f"{source} {reason}. automed supports 2-D images with one class each.")
    if name not in catalog:
        raise InputError(f"{source}: unknown MedMNIST data set. {suggest_name(name, catalog)}")
    entry = catalog[name]
    if image_size not in entry["md5"]:
        raise InputError(f"{source}: the available image sizes are {', '.join(entry['md5'])}.")

    # The medmnist package uses the same path, so its downloads are reused.
    file_name = f"{name}.npz" if image_size == _DEFAULT_IMAGE_SIZE else f"{name}_{image_size}.npz"
    path = Path.home() / ".medmnist" / file_name
    download_seconds = 0 if path.exists() else _download_archive(path, entry["md5"][image_size])
    source_index = read_npz(path, str(path), test_only)
    class_names = {str(index): class_name for index, class_name in enumerate(entry["classes"])}
    if any(record.label not in class_names for record in source_index.records):
        raise InputError(
            f"{path} has labels that {name} does not define. Delete the file to download it again."
        )
    records = [replace(record, label=class_names[record.label]) for record in source_index.records]
    return replace(
        source_index,
        records=records,
        class_order=entry["classes"],
        notes=[f"Read {path}: MedMNIST (Yang et al. 2023), {entry['licence']}."],
        download_seconds=download_seconds,
    )


def _download_archive(path: Path, md5: str) -> float:
    """Download and verify the file for `path`. Return the elapsed seconds."""
    import pooch

    start_time = time.time()
    url = f"{os.environ.get('AUTOMED_MEDMNIST_URL') or _DEFAULT_BASE_URL}/{path.name}"
    logger.info(f"Downloading {url} to {path.parent}")
    pooch.get_logger().setLevel("WARNING")
    try:
        with closing(DownloadProgressBar(path.name)) as progress_bar:
            downloader = pooch.HTTPDownloader(progressbar=progress_bar, chunk_size=2**16)
            pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, downloader=downloader)
    except ValueError:
        raise AutomedError(
            f"{url} failed its MD5 check, and the download was deleted. Try again."
        ) from None
    except OSError as error:
        raise InputError(
            f"{url} cannot be downloaded ({describe_error(error)}). Check the connection, or copy "
            f"the file to {path.parent}."
        ) from None
    return time.time() - start_time
