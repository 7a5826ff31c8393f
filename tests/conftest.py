import os
import shutil
import socket
import subprocess
import sys
import time
import uuid

import pytest
from hypothesis import settings

from tests.helpers import TINY_SPACE, patch_in_process_trials, run_cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Hide the user's cache, runs and AWS account, and disable the EC2 metadata service."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "AUTOMED_"))]:
            patch.delenv(name)
        patch.setenv("AUTOMED_CACHE", str(home / "cache"))
        patch.setenv("AUTOMED_STORAGE", str(home / "runs"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", str(home / "none"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "none"))
        patch.setenv("AWS_ACCESS_KEY_ID", "automed-test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "automed-test-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts Ray or trains a model, and is scheduled first")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign one xdist group per module, and schedule the slow modules first.

    All modules that use `searched` share one group, so that its search runs only once.
    """
    search_modules = {item.module for item in items if "searched" in item.fixturenames}
    slow_modules = {item.module for item in items if item.get_closest_marker("slow")}
    slow_modules |= search_modules
    for item in items:
        group_name = "searched" if item.module in search_modules else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group_name))
    items.sort(key=lambda item: item.module not in slow_modules)


@pytest.fixture
def without_ray():
    """Run trials sequentially in the test process."""
    with patch_in_process_trials():
        yield


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The URL of an S3 server on loopback: MinIO if it is installed, otherwise moto."""
    port = find_free_port()
    if shutil.which("minio"):
        directory = tmp_path_factory.mktemp("minio")
        command = ["minio", "server", "--address", f"127.0.0.1:{port}", str(directory / "data")]
        command += ["--certs-dir", str(directory / "certs")]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **output_options) as server:
        try:
            wait_for_s3(f"http://127.0.0.1:{port}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def wait_for_s3(endpoint):
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.Session().client("s3", endpoint_url=endpoint)
    for _ in range(30):
        try:
            return client.list_buckets()
        except (BotoCoreError, ClientError):
            time.sleep(0.5)
    pytest.fail("the S3 server did not start")


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The s3:// location of a new, empty bucket."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    name = f"models-{uuid.uuid4().hex[:8]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    """A location that does not exist yet, once on disk and once in S3."""
    parent = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    return f"{parent}/some/model"


@pytest.fixture(scope="session")
def pretrained_weights():
    from automed import InputError
    from automed.models.backbones import fetch_weights
    from automed.models.effpcnet import EffPCNetConfig

    try:
        fetch_weights(EffPCNetConfig().backbone_name)
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """The demo images as class directories of PNG and JPEG files in several sizes."""
    from PIL import Image

    from automed.data.readers.demo import generate_demo

    root = tmp_path_factory.mktemp("patient-data")
    for index, record in enumerate(generate_demo().records):
        (root / record.label).mkdir(exist_ok=True)
        image = Image.fromarray(record.image).resize((40 + index % 3 * 30, 40))
        image.save(root / record.label / f"patient-{index}.{'jpg' if index % 2 else 'png'}")
    return root


@pytest.fixture(scope="session")
def searched(tmp_path_factory, image_directory):
    """The completed process of a timed `automed search` over a user-defined space file."""
    directory = tmp_path_factory.mktemp("searched")
    (directory / "tiny.yaml").write_text(TINY_SPACE)
    arguments = ["--space", "tiny.yaml", "--data", image_directory, "--name", "tiny", "--keep", 3]
    result = run_cli("search", *arguments, "--time", "60s", "--trials", 10, "--json", cwd=directory)
    assert result.returncode == 0, result.stderr
    return result
