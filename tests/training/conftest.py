import pytest

from tests.helpers import create_demo_splits


@pytest.fixture(scope="session")
def demo_splits(tmp_path_factory):
    return create_demo_splits(tmp_path_factory.mktemp("pixels"))


@pytest.fixture
def train_images(demo_splits):
    return demo_splits[0]


@pytest.fixture
def val_images(demo_splits):
    return demo_splits[1]
