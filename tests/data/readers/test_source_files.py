"""Sources in S3, against the loopback server of the `bucket` fixture."""

import pytest

from automed import InputError
from automed.data.readers import read_source
from tests.data.helpers import TABLE_ROWS, write_table
from tests.helpers import IMAGE_NAMES, load_source_dataset, write_images


def test_s3_source_equals_local_source_and_cache_follows_updates(tmp_path, bucket):
    import boto3

    client, prefix = boto3.Session().client("s3"), f"{bucket}/study"

    def upload_file(name):
        client.upload_file(str(tmp_path / name), bucket.removeprefix("s3://"), f"study/{name}")

    write_images(tmp_path, IMAGE_NAMES)
    table = write_table(tmp_path, ["image,dx", *TABLE_ROWS])
    for name in [*IMAGE_NAMES, table.name]:
        upload_file(name)
    local = load_source_dataset(tmp_path)
    for source in (f"{prefix}/", f"{prefix}/{table.name}"):
        remote = load_source_dataset(source)
        assert (remote.summary.digest, remote.splits) == (local.summary.digest, local.splits)
    assert load_source_dataset(table, images=prefix).splits == local.splits
    assert read_source(prefix).download_seconds == 0

    write_images(tmp_path, IMAGE_NAMES[:1], size=(13, 13))
    upload_file(IMAGE_NAMES[0])
    assert (
        load_source_dataset(prefix).summary.digest == load_source_dataset(tmp_path).summary.digest
    )
    with pytest.raises(InputError, match="does not exist"):
        load_source_dataset(f"{prefix}/other.csv")
