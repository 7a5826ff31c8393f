"""Storage under an S3 prefix, with the conditional writes that a run's lease needs."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from automed.core.errors import InputError
from automed.storage.base import Storage


class VersionedObject(NamedTuple):
    """An S3 object, as `read_versioned` returns it for a later `compare_and_swap`."""

    content: bytes
    etag: str  # changes with the content
    age_seconds: float  # since the last write, by the server's clock


class S3Storage(Storage):
    """The objects under `prefix` in `bucket`.

    The endpoint, region and credentials come from the standard AWS configuration.
    """

    def __init__(self, bucket: str, prefix: str) -> None:
        import boto3  # slow to import, and local use does not need it
        from botocore.config import Config
        from botocore.session import Session

        self.bucket = bucket
        self.prefix = f"{prefix}/" if prefix else ""
        config = Config(connect_timeout=5, retries={"mode": "standard"})
        # Some S3-compatible stores reject boto3's default checksums. Only the default changes, so
        # the environment and the config file can still enable them, as Object Lock requires.
        checksum_defaults = {
            name: (name, f"AWS_{name.upper()}", "when_required", None)
            for name in ("request_checksum_calculation", "response_checksum_validation")
        }
        with self._translate_errors():
            session = boto3.Session(botocore_session=Session(checksum_defaults))
            self._client: Any = session.client("s3", config=config)
        self.endpoint: str = self._client.meta.endpoint_url

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".removesuffix("/")

    def __truediv__(self, name: str) -> "S3Storage":
        subdirectory = copy.copy(self)
        subdirectory.prefix = f"{self.prefix}{name}/"
        return subdirectory

    def list_names(self) -> set[str]:
        return set(self._list_objects(Delimiter="/"))

    def list_versions(self) -> dict[str, str]:
        """Return, for each file at any depth, a version string that changes with its content."""
        return {
            name: f"{entry.get('ETag')} {entry['Size']} {entry['LastModified']}"
            for name, entry in self._list_objects().items()
        }

    def list_directories(self) -> set[str]:
        entries = self._list_entries("CommonPrefixes", Delimiter="/")
        names = {entry["Prefix"].removeprefix(self.prefix)[:-1] for entry in entries}
        return names - {"", ".", ".."}

    def _list_objects(self, **options: str) -> dict[str, Any]:
        entries = self._list_entries("Contents", **options)
        return {entry["Key"].removeprefix(self.prefix): entry for entry in entries}

    def _list_entries(self, response_key: str, **options: str) -> list[Any]:
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self.prefix, **options
            )
            return [entry for page in pages for entry in page.get(response_key, [])]

    def read_versioned(self, name: str) -> VersionedObject | None:
        """Return the object `name` with its ETag and age, or None if it does not exist."""
        with self._translate_errors():
            try:
                response = self._client.get_object(Bucket=self.bucket, Key=self.prefix + name)
            except self._client.exceptions.NoSuchKey:
                return None
            server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
            age = (server_time - response["LastModified"]).total_seconds()
            return VersionedObject(response["Body"].read(), response["ETag"], age)

    def compare_and_swap(self, name: str, content: bytes, expected: VersionedObject | None) -> bool:
        """Write `content` if the object still equals `expected` (None: is absent). Return success.

        `content` must be unique to the writer, e.g. through a token: a retried request that had
        succeeded fails its own precondition, and is recognised by the stored content.
        """
        condition = {"IfMatch": expected.etag} if expected else {"IfNoneMatch": "*"}
        if self._put_conditionally(name, content, condition):
            return True
        current = self.read_versioned(name)
        if expected and current and current.etag == expected.etag:
            # The precondition holds. Ceph-based stores match only an ETag without its quotes.
            if self._put_conditionally(name, content, {"IfMatch": expected.etag.strip('"')}):
                return True
            current = self.read_versioned(name)
        return current is not None and current.content == content

    def _put_conditionally(self, name: str, content: bytes, condition: dict[str, str]) -> bool:
        with self._translate_errors():
            try:
                self._client.put_object(
                    Bucket=self.bucket, Key=self.prefix + name, Body=content, **condition
                )
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (409, 412):
                    raise
                return False
        return True

    def read_bytes(self, name: str) -> bytes:
        with self._translate_errors():
            response = self._client.get_object(Bucket=self.bucket, Key=self.prefix + name)
            return bytes(response["Body"].read())

    def download_file(self, name: str, destination: Path) -> None:
        with self._translate_errors():
            self._client.download_file(self.bucket, self.prefix + name, str(destination))

    def put_file(self, file: Path) -> None:
        with file.open("rb") as stream:
            self.upload_stream(file.name, stream)

    def upload_stream(self, name: str, file: BinaryIO, in_background: bool = False) -> None:
        """Upload `file` as `name`. `in_background` uses no threads, as they would delay exit."""
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(use_threads=not in_background)
        with self._translate_errors():
            self._client.upload_fileobj(file, self.bucket, self.prefix + name, Config=config)

    def move_from(self, source: Self, name: str, local_copy: Path | None = None) -> None:
        """Upload and delete, because CopyObject needs a read permission that may be missing."""
        with tempfile.TemporaryDirectory() as download_directory:
            if local_copy is None:
                local_copy = Path(download_directory) / name
                source.download_file(name, local_copy)
            self.put_file(local_copy)
        source.delete_file(name)

    def remove_directory(self) -> None:
        """Do nothing: a prefix exists only while it has objects."""

    def delete_file(self, name: str) -> None:
        with self._translate_errors():
            self._client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise InputError(
                f"{self}: {str(error).rstrip('.')}. Check that the bucket exists, and your AWS "
                "settings: AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE."
            ) from error
