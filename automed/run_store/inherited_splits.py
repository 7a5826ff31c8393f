"""Splits for `train --from`: images and patients of the source run keep their split."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from automed.core.errors import InputError, format_truncated_list
from automed.core.escaping import escape_csv_value
from automed.data.dataset import Dataset, check_trainable, resplit_dataset
from automed.data.groups import normalize_id
from automed.data.imaging.file_types import remove_image_suffix
from automed.data.source_index import SPLITS, Split
from automed.data.splits import SplitAssignment, assign_splits, compute_components
from automed.data.validation import collect_errors
from automed.run_store.local_run import RunDirectory
from automed.run_store.split_table import parse_assignment

StoredRow = dict[str, str]  # of the source run's splits.csv
Evidence = Literal["image", "patient", "name"]

# Above this fraction of file names whose group spans several splits, the names are coincidental.
_MAX_NAME_CONFLICT_FRACTION = 0.1
# Without digests, equal names identify images if this fraction of them also have equal labels.
_MIN_LABEL_AGREEMENT = 0.9
_EVIDENCE_DESCRIPTIONS: dict[Evidence, str] = {
    "image": "as the same image",
    "patient": "by patient id or as a duplicate",
    "name": "by file name",
}
_REMEDY_WITHOUT_FROM = "or train without --from (with --space and --set) to use new splits"


class _Match(NamedTuple):
    """The stored split of an image.

    Only the evidence "image" is certain: unrelated data may have the same ids or file names.
    """

    evidence: Evidence
    stored_rows: list[StoredRow]  # of the image itself, or of the images whose split it takes
    assignment: SplitAssignment


def inherit_splits(
    run: RunDirectory, dataset: Dataset, seed: int, ancestors: Sequence[RunDirectory] = ()
) -> tuple[Dataset, list[str]]:
    """Return `dataset` with the splits of `run`, and notes for the user.

    Only new groups are assigned randomly, with `seed`. `ancestors` are the runs that `run` descends
    from by `--from`, nearest first. They supply the splits of images that `run` did not have.
    """
    record, own_rows = run.read_record(), run.read_table(run.splits_file)
    stored = _add_ancestor_rows(own_rows, ancestors)
    is_same_source = record.data.source == dataset.summary.source
    trust_names = is_same_source or _has_matching_labels(own_rows, dataset)
    matches, ignored_name_count = _match_images(stored, dataset, trust_names)
    if "val" not in dataset.summary.given_splits:
        matches = _unify_patient_splits(matches, dataset)
    source_runs = [run, *ancestors] if len(stored) > len(own_rows) else [run]
    fold_counts = {source_run.read_record().options.folds for source_run in source_runs}
    has_same_folds = fold_counts == {dataset.summary.folds}

    def has_moved(match: _Match, split: Split, fold: int | None) -> bool:
        """If the fold count differs, compare only whether the image is in the test split."""
        previous_assignments = [parse_assignment(row) for row in match.stored_rows]
        if not has_same_folds:
            return (split == "test") not in {
                assignment.split == "test" for assignment in previous_assignments
            }
        if record.options.folds:
            return (split, fold) not in previous_assignments
        return split not in {assignment.split for assignment in previous_assignments}

    def list_moved(candidate: Dataset) -> set[int]:
        splits, folds = candidate.splits, candidate.folds
        return {
            index
            for index, match in matches.items()
            if has_moved(match, splits[index], folds[index])
        }

    result = dataset
    if list_moved(dataset) or any(
        has_moved(match, *match.assignment) for match in matches.values()
    ):
        fixed = {index: match.assignment for index, match in matches.items()}
        if not has_same_folds:
            fixed = _drop_folds(fixed, dataset, seed, redraw_val=any(fold_counts))
        result = resplit_dataset(dataset, seed, fixed, run.name)
    known = {index: match for index, match in matches.items() if match.evidence == "image"}
    _check_test_boundary(run.name, result, known)
    _check_new_links(run.name, result, known)
    if not known and collect_errors(result):
        return _set_source_run(check_trainable(dataset), run.name), [
            f"No image is identical to one of {run.name}, and following its patient ids or file "
            f"names ({len(matches):,} images) would leave a split without a class. The splits are "
            f"reassigned: the test split may have patients that {run.name} trained on."
        ]
    try:
        check_trainable(result)
    except InputError as error:
        if collect_errors(dataset):
            raise
        raise InputError(
            f"{error} The images and patients of {run.name} keep their split. Add new ones, "
            f"{_REMEDY_WITHOUT_FROM}."
        ) from None
    moved = list_moved(result)
    known_names = {row["image"] for match in known.values() for row in match.stored_rows}
    has_every_image = all(row["image"] in known_names for row in own_rows)
    result = _set_source_run(result, record.data.source_run if has_every_image else run.name)
    if len(known) == len(own_rows) == len(result.records) and not moved:
        return result, []
    notes = [_describe_matches(run.name, matches, moved, len(result.records))]
    if ignored_name_count:
        notes.append(
            f"{ignored_name_count:,} file names also occur in {run.name}, but this data's groups "
            "span that run's splits, so the names are not followed. If they are the same images, "
            f"the test split is not independent of {run.name}."
        )
    return result, notes


def _set_source_run(dataset: Dataset, run_name: str | None) -> Dataset:
    return replace(dataset, summary=dataset.summary.model_copy(update={"source_run": run_name}))


def _add_ancestor_rows(rows: list[StoredRow], ancestors: Sequence[RunDirectory]) -> list[StoredRow]:
    """Add each missing image's row from the nearest ancestor. Rows without digests are skipped."""
    for ancestor in ancestors:
        digests = {None, *(row.get("digest") for row in rows)}
        ancestor_rows = ancestor.read_table(ancestor.splits_file)
        rows = rows + [row for row in ancestor_rows if row.get("digest") not in digests]
    return rows


def _has_matching_labels(stored: list[StoredRow], dataset: Dataset) -> bool:
    stored_labels = {row["image"]: row["label"] for row in stored}
    agreements = [
        stored_labels[name] == escape_csv_value(record.label)
        for record in dataset.records
        if (name := str(escape_csv_value(record.name))) in stored_labels
    ]
    return bool(agreements) and sum(agreements) >= _MIN_LABEL_AGREEMENT * len(agreements)


def _unify_patient_splits(matches: dict[int, _Match], dataset: Dataset) -> dict[int, _Match]:
    """Assign to training all images of a patient id that has training and validation images."""
    indices_by_patient = defaultdict(list)
    for index, match in matches.items():
        if dataset.groups[index] and match.assignment.split != "test":
            indices_by_patient[dataset.groups[index]].append(index)
    unified = dict(matches)
    for indices in indices_by_patient.values():
        assignment = _choose_assignment(matches[index].assignment for index in indices)
        unified |= {index: matches[index]._replace(assignment=assignment) for index in indices}
    return unified


def _match_images(
    stored: list[StoredRow], dataset: Dataset, trust_names: bool
) -> tuple[dict[int, _Match], int]:
    """Return the matches by image index, and the count of file names ignored as coincidental.

    `trust_names` identifies images by name where `stored` has no digests.
    """
    names = [str(escape_csv_value(record.name)) for record in dataset.records]
    if "digest" in stored[0]:
        identical = _look_up_rows(stored, lambda row: row["digest"], dataset.short_digests)
        identical = [
            [row for row in rows if row["image"] == name] or rows
            for rows, name in zip(identical, names, strict=True)
        ]
    else:
        identical = _look_up_rows(stored if trust_names else [], lambda row: row["image"], names)
    patient_ids = [normalize_id(str(escape_csv_value(group or ""))) for group in dataset.groups]
    same_patient = _look_up_rows(
        stored, lambda row: normalize_id(row.get("group", "")), patient_ids
    )
    matched_names = {row["image"] for rows in identical for row in rows}
    same_name = _match_names([row for row in stored if row["image"] not in matched_names], names)

    groups = _list_members(dataset.group_ids.tolist())
    related = [
        _merge_rows(identical, group) or _merge_rows(same_patient, group) for group in groups
    ]
    named = [_merge_rows(same_name, group) for group in groups]
    name_count = sum(map(bool, same_name))
    conflict_count = sum(
        bool(same_name[index])
        for group, rows in zip(groups, named, strict=True)
        if len({row["split"] for row in rows}) > 1
        for index in group
    )
    use_names = conflict_count <= _MAX_NAME_CONFLICT_FRACTION * name_count

    matches = {}
    for group, related_rows, named_rows in zip(groups, related, named, strict=True):
        if not (rows := related_rows or (named_rows if use_names else [])):
            continue
        assignment = _choose_assignment(map(parse_assignment, rows))
        for index in group:
            if own_rows := identical[index]:
                own_assignment = _choose_assignment(map(parse_assignment, own_rows))
                matches[index] = _Match("image", own_rows, own_assignment)
            elif use_names and same_name[index]:
                matches[index] = _Match("name", same_name[index], assignment)
            else:
                matches[index] = _Match("patient", rows, assignment)
    return matches, 0 if use_names else name_count


def _match_names(stored: list[StoredRow], names: list[str]) -> list[list[StoredRow]]:
    """Match converted images, whose digests differ, by path or by a stem unique in `stored`."""

    def get_stem(name: str) -> str:
        return remove_image_suffix(posixpath.basename(name))

    by_path = _look_up_rows(
        stored, lambda row: remove_image_suffix(row["image"]), map(remove_image_suffix, names)
    )
    by_stem = _look_up_rows(stored, lambda row: get_stem(row["image"]), map(get_stem, names))
    return [
        same_path or (same_stem if len(same_stem) == 1 else [])
        for same_path, same_stem in zip(by_path, by_stem, strict=True)
    ]


def _look_up_rows(
    stored: list[StoredRow], get_key: Callable[[StoredRow], str | None], keys: Iterable[str | None]
) -> list[list[StoredRow]]:
    """Return the stored rows for each of `keys`. None matches no row."""
    rows_by_key = defaultdict(list)
    for row in stored:
        rows_by_key[get_key(row)].append(row)
    return [rows_by_key.get(key, []) if key else [] for key in keys]


def _list_members(group_ids: Sequence[Hashable]) -> list[list[int]]:
    members = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        members[group_id].append(index)
    return list(members.values())


def _merge_rows(rows_by_image: list[list[StoredRow]], indices: list[int]) -> list[StoredRow]:
    """Return one row per distinct split and fold, as a patient may have thousands of images."""
    distinct_lists = {id(rows_by_image[index]): rows_by_image[index] for index in indices}
    rows = (row for image_rows in distinct_lists.values() for row in image_rows)
    return list({parse_assignment(row): row for row in rows}.values())


def _choose_assignment(assignments: Iterable[SplitAssignment]) -> SplitAssignment:
    """Prefer train to val to test, so that no training image is used for evaluation."""
    return min(assignments, key=lambda assignment: SPLITS.index(assignment.split))


def _drop_folds(
    fixed: dict[int, SplitAssignment], dataset: Dataset, seed: int, redraw_val: bool
) -> dict[int, SplitAssignment]:
    """Remove the folds. Set `redraw_val` if the source validation split was a whole fold."""
    indices, splits = list(fixed), [assignment.split for assignment in fixed.values()]
    if redraw_val:
        # The extra "test" row makes `assign_splits` draw the validation split only.
        preset_splits: list[Split] = [
            "test" if split == "test" else "train" for split in [*splits, "test"]
        ]
        labels, group_ids = np.append(dataset.labels[indices], 0), [*dataset.group_ids[indices], -1]
        splits = assign_splits(labels, group_ids, preset_splits, seed)[:-1]
    return {
        index: SplitAssignment(split, None) for index, split in zip(indices, splits, strict=True)
    }


def _check_test_boundary(run_name: str, dataset: Dataset, known: dict[int, _Match]) -> None:
    crossed = [
        f"{dataset.records[index].name} ({match.assignment.split} to {dataset.splits[index]})"
        for index, match in known.items()
        if (dataset.splits[index] == "test")
        not in {row["split"] == "test" for row in match.stored_rows}
    ]
    if crossed:
        raise InputError(
            f"--from {run_name}: the splits that {dataset.summary.source} gives would move "
            f"{len(crossed):,} images of that run into or out of the test split: "
            f"{format_truncated_list(crossed, 3)}. Make them agree with that run's splits.csv, "
            f"remove them from the source, {_REMEDY_WITHOUT_FROM}."
        )


def _check_new_links(run_name: str, dataset: Dataset, known: dict[int, _Match]) -> None:
    """Reject a patient id or a new duplicate that links a test image to another split.

    Three kinds of leak are only reported, as in any run: those in a source's own test split, those
    that the source run had, and near-duplicates among known images, whose detection depends on the
    rest of the data.
    """
    if "test" in dataset.summary.given_splits:
        return
    new_duplicate_ids = {
        duplicate_id
        for index, duplicate_id in enumerate(dataset.duplicate_ids)
        if index not in known
    }
    components = compute_components(
        dataset.groups,
        [value if value in new_duplicate_ids else None for value in dataset.duplicate_ids],
    )
    non_test_indices = {
        components[index]: index for index in known if dataset.splits[index] != "test"
    }
    records = dataset.records
    links = [
        f"{records[index].name} with {records[non_test_indices[components[index]]].name}"
        for index, match in known.items()
        if dataset.splits[index] == "test"
        and components[index] in non_test_indices
        and not any(row.get("leaked") == "1" for row in match.stored_rows)
    ]
    if links:
        raise InputError(
            f"--from {run_name}: patient ids or duplicates in {dataset.summary.source} link "
            f"{len(links):,} test images of that run with its training or validation images: "
            f"{format_truncated_list(links, 3)}. Correct the ids, remove those test images, "
            f"{_REMEDY_WITHOUT_FROM}."
        )


def _describe_matches(
    run_name: str, matches: dict[int, _Match], moved: set[int], image_count: int
) -> str:
    kept = Counter(match.evidence for index, match in matches.items() if index not in moved)
    text = f"{kept.total():,} of {image_count:,} images kept their split from {run_name}"
    if kept.keys() - {"image"}:
        parts = (
            f"{kept[key]:,} {description}"
            for key, description in _EVIDENCE_DESCRIPTIONS.items()
            if kept[key]
        )
        text += f" ({', '.join(parts)})"
    if new_count := image_count - len(matches):
        text += f"; {new_count:,} are new"
    if moved:
        text += (
            f"; {len(moved):,} are in another split than they, their patient id or their file name "
            "had in that run, as the source's own splits or groups require"
        )
    return f"{text}."
