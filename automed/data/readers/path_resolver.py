"""Resolves the image ids in a label table to files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from automed.core.errors import InputError, format_truncated_list
from automed.data.imaging.file_types import has_image_name, remove_image_suffix
from automed.data.readers.source_files import SourceFiles, count_common_directories
from automed.data.source_index import parse_split_name
from automed.storage.atomic_files import compute_sha256

_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/|\w+://")


class PathResolver:
    """Matches image ids to `files`.

    An id may omit a file's directories, suffix or leading zeros, but must not contradict them.
    """

    def __init__(self, files: SourceFiles) -> None:
        self._files = files

    def resolve_paths(
        self, image_ids: Sequence[str], hints: Sequence[Sequence[str]]
    ) -> list[str | None]:
        """Return each id's relative file name, or None if no file matches.

        `hints` has each image's class and split. Among several matching files, the one whose
        directories have these names is selected.
        """
        posix_paths = [image_id.replace("\\", "/") for image_id in image_ids]
        for paths in self._iterate_interpretations(posix_paths):
            if any(file_names := list(map(self._resolve_path, paths, hints))):
                break
        return file_names

    def can_resolve(self, image_id: str) -> bool:
        """Return whether any file matches `image_id`, ignoring its directories."""
        path = image_id.replace("\\", "/")
        return self._has_exact_match(path) or bool(self._find_candidates(path.rpartition("/")[2]))

    def _iterate_interpretations(self, paths: list[str]) -> Iterator[list[str]]:
        """Yield `paths`, and then successively less specific versions of them.

        The next version is tried only if no path at all resolves, so that a missing image is never
        replaced by a different file with a similar name.
        """
        yield paths
        if all(_ABSOLUTE_PATH.match(path) for path in paths if path):
            # The common prefix of paths from another machine does not exist on this one.
            depth = count_common_directories(path.split("/")[:-1] for path in paths if path)
            paths = ["/".join(path.split("/")[depth:]) for path in paths]
            yield paths
        base_names = [path.rpartition("/")[2] for path in paths]
        are_base_names_unique = len(set(base_names)) == len(set(paths))
        if are_base_names_unique and not any("/" in name for name in self._image_names):
            paths = base_names  # --images is the directory that the paths refer to
            yield paths
        yield list(map(remove_image_suffix, paths))  # the images were converted to another format

    def _has_exact_match(self, path: str) -> bool:
        return has_image_name(path) is not False and self._files.has_file(path)

    def _resolve_path(self, path: str, hints: Sequence[str]) -> str | None:
        if self._has_exact_match(path):
            return os.path.normpath(path).replace(os.sep, "/")
        candidates = self._find_candidates(path)
        if len(candidates) > 1:
            hint_counts = {
                name: _count_matching_hints(name, hints)
                for name in candidates
                if self._files.has_file(name)
            }
            max_count = max(hint_counts.values(), default=0)
            candidates = [name for name, count in hint_counts.items() if count == max_count]
        if (
            len(candidates) > 1
            and len(set(map(compute_sha256, self._files.fetch_files(candidates)))) > 1
        ):
            raise InputError(
                f"'{path}' matches several different files in {self._files.location}: "
                f"{format_truncated_list(candidates, 3)}. Set --images to the directory to use, or "
                "put complete paths in the table."
            )
        return candidates[0] if candidates else None

    def _find_candidates(self, path: str) -> list[str]:
        """Return the files that match the base name of `path` and the most of its directories."""
        parts = [part for part in _normalize_name(path).split("/") if part not in (".", "..")]
        *directories, base_name = parts or [""]
        stem = remove_image_suffix(base_name)
        suffix = base_name.removeprefix(stem)
        min_overlap = 1 if directories else 0
        for names in (
            self._names_by_base_name.get(base_name, ()),
            self._names_by_integer.get(_parse_integer(stem), ()),
        ):
            overlaps = {
                name: _count_matching_directories(directories, _split_directories(name))
                for name in names
                if _normalize_name(name).endswith(suffix)
            }
            if (max_overlap := max(overlaps.values(), default=-1)) >= min_overlap:
                return [name for name, overlap in overlaps.items() if overlap == max_overlap]
        return []

    @cached_property
    def _image_names(self) -> list[str]:
        names = self._files.list_names(strict=False)
        return [name for name in names if has_image_name(name) is not False]

    @cached_property
    def _names_by_base_name(self) -> dict[str, list[str]]:
        """File names by normalized base name, both with and without the suffix."""
        index = defaultdict(list)
        for name in self._image_names:
            base_name = _normalize_name(name.rpartition("/")[2])
            for key in {base_name, remove_image_suffix(base_name)}:
                index[key].append(name)
        return index

    @cached_property
    def _names_by_integer(self) -> dict[int | None, list[str]]:
        """File names by numeric stem. Spreadsheets turn the id 007 into 7, and pandas into 7.0."""
        index: dict[int | None, list[str]] = defaultdict(list)
        for key, names in self._names_by_base_name.items():
            if key.isdecimal():
                index[int(key)] += names
        return index


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split_directories(name: str) -> list[str]:
    return _normalize_name(name).split("/")[:-1]


def _parse_integer(text: str) -> int | None:
    digits = text.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 100 else None


def _count_matching_directories(requested: list[str], actual: list[str]) -> int:
    """Return how many innermost directories both paths have, or -1 if any of them differs."""
    pairs = list(zip(reversed(requested), reversed(actual), strict=False))
    return len(pairs) if all(first == second for first, second in pairs) else -1


def _count_matching_hints(name: str, hints: Sequence[str]) -> int:
    directories = {parse_split_name(part) or part for part in _split_directories(name)}
    return len(directories & set(map(_normalize_name, hints)))
