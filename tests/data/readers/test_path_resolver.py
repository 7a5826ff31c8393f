"""Resolution of a table's image ids to files."""

import pytest

from automed.data.options import SourceOptions
from automed.data.readers import read_source
from tests.data.helpers import read_names_and_labels, write_table
from tests.helpers import IMAGE_NAMES


@pytest.mark.parametrize("image_ids", [["077", "012", "isic.1"], ["77", "12.0", "ISIC.1.png"]])
def test_ids_resolve_in_any_subdirectory(table_directory, image_ids):
    rows = [f"{image_id},{index % 2}," for index, image_id in enumerate(image_ids)]
    table = write_table(table_directory, ["id_code,level,", *rows])
    expected = [("part1/077.png", "0"), ("part2/deep/012.JPG", "1"), ("part2/ISIC.1.png", "0")]
    assert read_names_and_labels(table) == expected


def test_missing_image_does_not_resolve_to_file_with_equal_stem(table_directory):
    table = write_table(table_directory, ["image,label", "a/1.png,x", "c/1.png,y", "a/2.jpg,y"])
    assert [image.name for image in read_source(table).invalid_images] == ["c/1.png", "a/2.jpg"]


def test_label_disambiguates_equal_file_names(table_directory):
    rows = [f'"{index}",{index % 10},{name[0]}' for index, name in enumerate(IMAGE_NAMES)]
    table = write_table(table_directory, ['"image" ,"label"', *rows])
    assert read_names_and_labels(table) == [(name, name[0]) for name in IMAGE_NAMES]


def test_converted_images_resolve_and_unlisted_images_are_counted(table_directory):
    table = write_table(table_directory, ["image,label", "scans/0.dcm,x", "scans/1.dcm,y"])
    source_index = read_source(table, SourceOptions(images=str(table_directory / "a")))
    assert [record.name for record in source_index.records] == ["0.png", "1.png"]
    assert source_index.notes[1].startswith("Ignored 8 images that have no row")
