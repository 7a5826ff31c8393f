import pytest

from tests.helpers import IMAGE_NAMES, write_images


@pytest.fixture(scope="package")
def table_directory(tmp_path_factory):
    """A directory of images, in which each test writes its own label table."""
    directory = tmp_path_factory.mktemp("tables")
    nested_names = ["part1/077.png", "part2/deep/012.JPG", "part2/ISIC.1.png"]
    write_images(directory, [*IMAGE_NAMES, *nested_names])
    return directory
