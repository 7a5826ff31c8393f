"""One interface to a directory of files on disk or in S3, the cache, and atomic writes."""

import os
from pathlib import Path

from automed.core.errors import InputError
from automed.storage.base import Storage
from automed.storage.local import LocalStorage
from automed.storage.s3 import S3Storage, VersionedObject

__all__ = ["LocalStorage", "S3Storage", "Storage", "VersionedObject", "open_storage"]


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """Return the storage at a local path or at s3://BUCKET/PREFIX, which need not exist yet."""
    scheme, separator, url_path = str(location).partition("://")
    if not separator:
        return LocalStorage(Path(location).expanduser().absolute())
    bucket, _, prefix = url_path.partition("/")
    if scheme.lower() != "s3" or not bucket:
        raise InputError(f"{location}: expected a local directory or s3://BUCKET/PREFIX.")
    return S3Storage(bucket, prefix.strip("/"))
