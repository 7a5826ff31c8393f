"""S3 checksums and conditional writes, including the quirks of S3-compatible stores."""

import json

import pytest
from botocore.exceptions import ConnectionClosedError

from automed import InputError
from automed.run_store.heartbeat import Heartbeat
from automed.run_store.lease import Lease, get_lease_holder
from automed.storage import open_storage


def register_handler(remote, event, handler):
    remote._client.meta.events.register_first(f"{event}.s3.PutObject", handler)


def test_retried_successful_write_keeps_lease(bucket, monkeypatch):
    remote, statuses = open_storage(f"{bucket}/run"), []
    http_session = remote._client._endpoint.http_session
    send = http_session.send

    def lose_successful_responses(request):
        response = send(request)
        if request.method == "PUT":
            statuses.append(response.status_code)
            if response.status_code == 200:
                raise ConnectionClosedError(endpoint_url=request.url)
        return response

    monkeypatch.setattr(http_session, "send", lose_successful_responses)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with Lease.acquire(remote, "run", stale_token=None) as lease:
        assert statuses == [200, 412]
        lease.renew()
        assert statuses[2:4] == [200, 412]
        assert get_lease_holder(remote).token == lease.token
    assert get_lease_holder(remote) is None


@pytest.mark.parametrize("accepts_quotes", [True, False])
def test_lease_works_with_either_etag_format(bucket, accepts_quotes):
    def reject_other_form(params, **_):
        if "IfMatch" in params and params["IfMatch"].startswith('"') != accepts_quotes:
            params["IfMatch"] = "0" * 32  # the server answers 412

    remote = open_storage(f"{bucket}/run")
    register_handler(remote, "before-parameter-build", reject_other_form)
    for _ in range(2):
        with Lease.acquire(remote, "run", stale_token=None) as lease:
            stale = remote.read_versioned("writer.json")
            lease.renew()
            assert get_lease_holder(remote).beat > json.loads(stale.content)["beat"]
            assert not remote.compare_and_swap("writer.json", b"stale", stale)
            assert get_lease_holder(remote).token == lease.token
        assert get_lease_holder(remote) is None


def test_concurrent_writer_is_rejected(bucket):
    remote, other_writer = open_storage(f"{bucket}/run"), Heartbeat(host="other-host")

    def write_other_heartbeat(**_):
        open_storage(str(remote)).compare_and_swap(
            "writer.json", other_writer.model_dump_json().encode(), None
        )

    register_handler(remote, "before-parameter-build", write_other_heartbeat)
    with (
        pytest.raises(InputError, match="on other-host"),
        Lease.acquire(remote, "run", stale_token=None),
    ):
        pass
    assert get_lease_holder(remote).token == other_writer.token


@pytest.mark.parametrize(
    ("environment", "config_file", "expects_checksum"),
    [
        (None, None, False),
        ("when_supported", None, True),
        (None, "when_supported", True),
        ("when_required", "when_supported", False),
    ],
)
def test_upload_checksum_follows_aws_settings(
    bucket, tmp_path, monkeypatch, environment, config_file, expects_checksum
):
    if environment:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", environment)
    if config_file:
        config = tmp_path / "config"
        config.write_text(f"[profile clinic]\nrequest_checksum_calculation = {config_file}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        monkeypatch.setenv("AWS_PROFILE", "clinic")
    remote, headers = open_storage(bucket), []
    register_handler(remote, "before-send", lambda request, **_: headers.append(request.headers))
    (tmp_path / "file").write_text("content")
    remote.put_file(tmp_path / "file")
    assert remote.compare_and_swap("writer.json", b"{}", None)
    assert ["x-amz-checksum-crc32" in request_headers for request_headers in headers] == [
        expects_checksum
    ] * 2
    assert remote.read_bytes("file") == b"content"


def test_multipart_upload_with_checksum_moves_in_object_lock_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    remote = open_storage(f"{bucket}-locked")
    retention = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    remote._client.create_bucket(Bucket=remote.bucket, ObjectLockEnabledForBucket=True)
    remote._client.put_object_lock_configuration(
        Bucket=remote.bucket,
        ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": retention},
    )
    (tmp_path / "weights").write_bytes(content := b"123456789" * 2**20)
    (remote / "staging").put_file(tmp_path / "weights")
    remote.move_from(remote / "staging", "weights")
    remote.download_file("weights", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content
    assert set(remote.list_versions()) == {"weights"}
