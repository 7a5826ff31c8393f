"""Writing a bundle to a `Storage` atomically, and fetching it with verified checksums."""

from contextlib import suppress
from pathlib import Path
from typing import get_args

from automed.bundle.manifest import (
    INT8_FILENAME,
    MANIFEST_FILENAME,
    ONNX_DATA_FILENAME,
    Checksum,
    Manifest,
    PayloadFilename,
    read_manifest,
)
from automed.core.errors import InputError, format_truncated_list
from automed.core.serialization import parse_document
from automed.storage import LocalStorage, Storage
from automed.storage.atomic_files import compute_sha256, write_atomically
from automed.storage.cache import compute_cache_key, get_cache_directory, lock_cache_entry

_STAGING_DIRECTORY = ".automed-staging"
_UNFINISHED_MARKER = ".automed-unfinished"  # from an earlier release's interrupted export


def find_conflict(destination: Storage) -> str | None:
    """Describe the files that an export would replace, ignoring an interrupted first export."""
    names = destination.list_names()
    if MANIFEST_FILENAME in names:
        return "a bundle"
    conflicts = names & set(get_args(PayloadFilename))
    if _UNFINISHED_MARKER in names:
        conflicts &= {ONNX_DATA_FILENAME}
    if staged_manifest := read_manifest(destination / _STAGING_DIRECTORY):
        conflicts -= set(staged_manifest.payload_filenames)
    return format_truncated_list(sorted(conflicts)) if conflicts else None


def check_destination(destination: Storage, overwrite: bool) -> None:
    """Raise `InputError` if `destination` is unusable, or has a conflict without `overwrite`."""
    if overwrite:
        destination.list_names()  # reports an unusable destination before the export starts
    elif conflict := find_conflict(destination):
        raise InputError(
            f"{destination} already holds {conflict}. Add --overwrite, or choose another --to."
        )


def publish_bundle(local_directory: Path, manifest: Manifest, destination: Storage) -> None:
    """Copy the payload in `local_directory` to `destination`, with `manifest` and checksums.

    After any failure, `fetch_bundle` returns either the old or the new bundle. The files are copied
    to a staging directory inside `destination`, and then moved to the top level. The staged
    manifest is the commit point: it is written last, and moved last.
    """
    payload = manifest.payload_filenames
    checksums = {name: Checksum(sha256=compute_sha256(local_directory / name)) for name in payload}
    final_manifest = manifest.model_copy(update={"files": checksums})
    (local_directory / MANIFEST_FILENAME).write_text(
        final_manifest.model_dump_json(indent=2), encoding="utf-8"
    )
    staging = destination / _STAGING_DIRECTORY
    if interrupted_manifest := read_manifest(staging):
        _install_staged(destination, interrupted_manifest)
    _delete_staging(staging)
    try:
        for name in (*payload, MANIFEST_FILENAME):
            staging.put_file(local_directory / name)
    except BaseException:
        with suppress(InputError):  # the next export deletes what remains
            _delete_staging(staging)
        raise
    _install_staged(destination, final_manifest, local_directory=local_directory)


def _install_staged(
    destination: Storage, manifest: Manifest, local_directory: Path | None = None
) -> None:
    """Move the staged files to the top level. Also completes an interrupted installation."""
    staging = destination / _STAGING_DIRECTORY
    for name in _list_obsolete_files(destination, manifest):
        destination.delete_file(name)
    staged_names = staging.list_names()
    for name in (*manifest.payload_filenames, MANIFEST_FILENAME):
        if name in staged_names:
            destination.move_from(staging, name, local_directory and local_directory / name)
    staging.remove_directory()


def _list_obsolete_files(destination: Storage, new_manifest: Manifest) -> list[str]:
    """Return the top-level files that an earlier export wrote, and that no new file replaces."""
    names = destination.list_names()
    candidates = sorted(
        names & {INT8_FILENAME, ONNX_DATA_FILENAME} - set(new_manifest.payload_filenames)
    )
    if _UNFINISHED_MARKER in names:
        return [*(name for name in candidates if name == INT8_FILENAME), _UNFINISHED_MARKER]
    if not candidates or MANIFEST_FILENAME not in names:
        return []
    content = destination.read_bytes(MANIFEST_FILENAME)
    try:
        old_payload = parse_document(Manifest, content, MANIFEST_FILENAME).payload_filenames
    except InputError:  # --overwrite also replaces a damaged bundle
        return candidates
    return [name for name in candidates if name in old_payload]


def _delete_staging(staging: Storage) -> None:
    """Delete the manifest first, so that an incomplete bundle is never committed."""
    for name in sorted(staging.list_names(), key=lambda name: name != MANIFEST_FILENAME):
        staging.delete_file(name)
    staging.remove_directory()


def fetch_bundle(storage: Storage) -> tuple[Manifest, dict[str, Path]]:
    """Return the manifest, and the local path of each payload file after checksum verification.

    The files keep their names and share a directory, as ONNX external data requires.
    """
    names, staging = storage.list_names(), storage / _STAGING_DIRECTORY
    staged_names = staging.list_names()
    sources = dict.fromkeys(names, storage)
    if MANIFEST_FILENAME in staged_names:  # committed, and its installation is incomplete
        sources |= dict.fromkeys(staged_names, staging)
    if MANIFEST_FILENAME not in sources:
        is_interrupted = staged_names or _UNFINISHED_MARKER in names
        cause = "its export was interrupted" if is_interrupted else f"it has no {MANIFEST_FILENAME}"
        raise InputError(
            f"{storage} is not a bundle: {cause}. Use a location that `automed export` printed."
        )
    content = sources[MANIFEST_FILENAME].read_bytes(MANIFEST_FILENAME)
    manifest = parse_document(
        Manifest, content, f"{sources[MANIFEST_FILENAME]}/{MANIFEST_FILENAME}"
    )
    digests: dict[str, str] = {name: entry.sha256 for name, entry in manifest.files.items()}
    for name in manifest.payload_filenames:
        if name not in digests or name not in sources:
            raise InputError(f"{storage} lacks {name}. Copy or export the bundle again.")
    first_source, *other_sources = {sources[name] for name in manifest.payload_filenames}
    if isinstance(first_source, LocalStorage) and not other_sources:
        directory = first_source.path
        for name in manifest.payload_filenames:
            _verify_checksum(directory / name, digests[name], f"{first_source}/{name}")
    else:
        directory = get_cache_directory("bundles") / compute_cache_key(digests)
        for name in manifest.payload_filenames:
            _cache_file(sources[name], directory / name, digests[name])
    return manifest, {name: directory / name for name in manifest.payload_filenames}


def _cache_file(source: Storage, path: Path, digest: str) -> None:
    if path.exists() and compute_sha256(path) == digest:
        return
    with lock_cache_entry(path.parent):
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path) as temporary_path:
            source.download_file(path.name, temporary_path)
            _verify_checksum(temporary_path, digest, f"{source}/{path.name}")


def _verify_checksum(path: Path, digest: str, location: str) -> None:
    if compute_sha256(path) != digest:
        raise InputError(
            f"{location} does not match its checksum, so it is damaged or was changed. "
            "Copy or export the bundle again."
        )
