"""Ray's launcher and autoscaler code on clusters/aws.yaml, with moto's EC2 and mock hosts.

No command is executed: `MockHost` records each one, and returns Docker's expected output.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from moto.server import ThreadedMotoServer
from ruamel.yaml import YAML

from automed.execution.settings import configure_ray_environment
from tests.helpers import ROOT

CLUSTERS = ROOT / "clusters"
DOCKERFILE = (CLUSTERS / "Dockerfile").read_text().replace("\\\n", " ")
ACCOUNT = "123456789012"
REGISTRY = f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com"
CONTAINER_HOME = "/home/ray"

pytestmark = pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow:DeprecationWarning")


def get_instruction_words(instruction):
    return " ".join(re.findall(rf"^{instruction} (.*)", DOCKERFILE, re.MULTILINE)).split()


class MockHost:
    """A `process_runner` for a new instance with Docker, whose image is in a private registry."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self):
        self.programs, self.commands, self.uploads = set(), [], {}
        self.is_logged_in = self.has_image = self.is_running = False

    def check_call(self, arguments, **streams):
        self.check_output(arguments)

    def check_output(self, arguments):
        self.programs.add(arguments[0])
        if arguments[0] == "rsync":
            self.uploads[arguments[-1].partition("~/")[2]] = Path(arguments[-2]).read_bytes()
            return b""
        [command] = shlex.split(arguments[-1])
        self.commands.append(command)
        if re.search(rf"docker login .* {REGISTRY}\b", command):
            self.is_logged_in = True
        elif "docker pull" in command and not (self.has_image and "image inspect" in command):
            if not self.is_logged_in:
                raise subprocess.CalledProcessError(1, command, stderr="no basic auth credentials")
            self.has_image = True
        elif "docker run" in command:
            self.is_running = True
        mounts = [{"Destination": target} for target in self.get_mount_targets()]
        outputs = {
            "command -v docker": "/usr/bin/docker",
            ".State.Running": json.dumps(self.is_running),
            ".Config.Env": json.dumps(get_instruction_words("ENV")),
            ".Config.Image": f"{REGISTRY}/automed:0.1.0",
            ".Mounts": json.dumps(mounts),
            "printenv HOME": CONTAINER_HOME,
            "/proc/meminfo": "MemAvailable: 15000000 kB",
        }
        return next((text for key, text in outputs.items() if key in command), "").encode()

    def find_command(self, text):
        [command] = [command for command in self.commands if text in command]
        return command

    def get_mount_targets(self):
        return re.findall(r" -v \S+:(\S+)", " ".join(self.commands))


def create_config():
    """aws.yaml with its placeholders replaced, and the resources that they name."""
    session = boto3.Session()
    ec2, iam = session.client("ec2"), session.client("iam")
    subnet = ec2.describe_subnets()["Subnets"][0]
    group = ec2.create_security_group(GroupName="ray", Description="ray", VpcId=subnet["VpcId"])
    for name in ("YOUR_HEAD_ROLE", "YOUR_WORKER_ROLE"):
        iam.create_instance_profile(InstanceProfileName=name)
    text = (CLUSTERS / "aws.yaml").read_text()
    for placeholder, value in {
        "YOUR_REGISTRY": REGISTRY,
        "subnet-YOUR_PRIVATE_SUBNET": subnet["SubnetId"],
        "sg-YOUR_GROUP": group["GroupId"],
        "ami-YOUR_IMAGE": "ami-12345678",
    }.items():
        text = text.replace(placeholder, value)
    return YAML(typ="safe", pure=True).load(text)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Set up a head node, update it after its login expires, then add and remove a worker."""
    user_home, head_home = tmp_path_factory.mktemp("user"), tmp_path_factory.mktemp("head")
    head, worker, head_actions = MockHost(), MockHost(), set()
    with (
        pytest.MonkeyPatch.context() as patch,
        configure_ray_environment(RAY_AUTH_TOKEN="test-token"),
    ):
        from ray.autoscaler._private import commands
        from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
        from ray.autoscaler._private.util import prepare_config
        from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
        from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller

        patch.setattr("ray.autoscaler._private.aws.node_provider.TAG_BATCH_DELAY", 0)
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
            patch.setenv("NO_PROXY", "127.0.0.1")
            patch.setenv("HOME", str(user_home))
            config = AWSNodeProvider.bootstrap_config(prepare_config(create_config()))
            provider = AWSNodeProvider(config["provider"], config["cluster_name"])
            options = {"no_restart": False, "restart_only": False, "override_cluster_name": None}
            options |= {"yes": True, "_provider": provider, "_runner": head}
            commands.get_or_create_head_node(config, "aws.yaml", **options)
            first_commands = list(head.commands)
            head.is_logged_in = False  # an ECR login expires after 12 hours
            commands.get_or_create_head_node(config, "aws.yaml", **options)
            head.commands = first_commands

            # Act as the autoscaler on the head node, with only the files uploaded to that node.
            patch.setenv("HOME", str(head_home))
            shutil.rmtree(user_home)
            for name, content in head.uploads.items():
                (head_home / name).parent.mkdir(exist_ok=True)
                (head_home / name).write_bytes(content)
            scaling = AutoscalingConfig(json.loads(head.uploads["ray_bootstrap_config.yaml"]))
            for resource in (provider.ec2, provider.ec2_fail_fast):
                resource.meta.client.meta.events.register(
                    "before-call", lambda model, **_: head_actions.add(f"ec2:{model.name}")
                )
            [node_id] = provider.create_node(scaling.get_cloud_node_config("gpu"), {}, 1)
            assert node_id in provider.non_terminated_nodes({})
            instance = SimpleNamespace(cloud_instance_id=node_id, instance_type="gpu")
            RayInstaller(provider, scaling, worker).install_ray(instance, "192.0.2.1")
            provider.terminate_nodes([node_id])
        finally:
            server.stop()
    return SimpleNamespace(head=head, worker=worker, head_actions=head_actions, config=config)


@pytest.mark.parametrize("node", ["head", "worker"])
def test_node_pulls_image_and_starts_ray_with_readable_token(launch, node):
    host = getattr(launch, node)
    assert host.has_image and host.uploads[".ray/auth_token"] == b"test-token"
    assert host.get_mount_targets() == [f"{CONTAINER_HOME}/.ray/auth_token"]
    assert "RAY_AUTH_MODE=token" in host.find_command("ray start")

    # The mounted token has mode 0600 and belongs to ssh_user, so the two UIDs must be equal.
    [uid] = re.findall(r"useradd --create-home --uid (\d+) ray\b", DOCKERFILE)
    assert get_instruction_words("USER") == ["ray"]
    assert host.find_command(f'test "$(id -u)" = {uid}')
    # Docker would create a missing parent directory of a mount for root.
    assert f"mkdir {CONTAINER_HOME}/.ray" in DOCKERFILE.partition("\nUSER ")[2]

    run_command = host.find_command("docker run")
    [shm_bytes] = re.findall(r"--shm-size='([\d.]+)b'", run_command)
    assert float(shm_bytes) > 0.3 * 15e6 * 1024  # the object store's default size
    assert ("--gpus=all" in run_command) == (node == "worker")


def test_image_has_required_programs_and_installs_only_wheels(launch):
    debian_packages = {"ssh": "openssh-client", "rsync": "rsync"}
    assert launch.worker.programs == set(debian_packages)
    [installed] = re.findall(r"apt-get install ([^&]*)", DOCKERFILE)
    assert set(debian_packages.values()) <= set(installed.split())
    [pip_options] = re.findall(r"pip install ([^&]*)", DOCKERFILE)
    assert "--only-binary=:all:" in pip_options.split()
    assert get_instruction_words("FROM") == ["python:3.14-slim"]


def test_head_policy_allows_autoscaler_calls(launch):
    statements = json.loads((CLUSTERS / "aws-head-policy.json").read_text())["Statement"]
    allowed = {
        action: statement["Resource"] for statement in statements for action in statement["Action"]
    }
    assert {action for action in allowed if action.startswith("ec2:")} == launch.head_actions
    profile = launch.config["available_node_types"]["gpu"]["node_config"]["IamInstanceProfile"]
    assert allowed["iam:PassRole"] == f"arn:aws:iam::YOUR_ACCOUNT:role/{profile['Name']}"
