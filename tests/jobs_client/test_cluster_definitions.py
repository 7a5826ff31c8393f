"""The files in clusters/, as far as they can be checked without a cluster."""

import copy
import re
import shlex
from importlib.metadata import version

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from automed.execution.nodes import read_autoscaler_nodes
from tests.helpers import ROOT

CLUSTERS = ROOT / "clusters"

# The fields of KubeRay's API reference that the files use. Its own schema is not installable.
CLUSTER_KEYS = {"rayVersion", "authOptions", "enableInTreeAutoscaling", "autoscalerOptions"}
GROUP_KEYS = {"groupName", "replicas", "minReplicas", "maxReplicas", "rayStartParams", "template"}


def read_definition(name):
    return YAML(typ="safe", pure=True).load((CLUSTERS / name).read_text())


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_kuberay_has_token_private_dashboard_and_autoscaled_gpu_workers(name, monkeypatch):
    spec = read_definition(name)["spec"]
    spec = spec.get("rayClusterSpec", spec)
    head, [workers] = spec.pop("headGroupSpec"), spec.pop("workerGroupSpecs")
    assert (set(spec), set(workers)) == (CLUSTER_KEYS, GROUP_KEYS)
    assert spec["rayVersion"] == version("ray")
    assert (spec["authOptions"], head["serviceType"]) == ({"mode": "token"}, "ClusterIP")
    assert spec["enableInTreeAutoscaling"] and workers["minReplicas"] < workers["maxReplicas"]
    [head_container], [worker] = (
        group["template"]["spec"]["containers"] for group in (head, workers)
    )
    monkeypatch.setenv(**head_container["env"][0])
    size = tuple(int(worker["resources"]["limits"][key]) for key in ("cpu", "nvidia.com/gpu"))
    assert [node[:2] for node in read_autoscaler_nodes()] == [size] * workers["maxReplicas"]
    for group in (head, workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"]
        kubernetes_validate.validate(pod, "1.34", strict=True)
    pod["spec"]["contianers"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod, "1.34", strict=True)


def test_rayjob_entrypoint_is_valid_command():
    from typer.main import get_command

    from automed.cli import app

    program, group, command, *arguments = shlex.split(
        read_definition("rayjob.yaml")["spec"]["entrypoint"]
    )
    parsed = (
        get_command(app).commands[group].commands[command].make_context(program, arguments).params
    )
    assert parsed["address"] == "auto" and parsed["name"]
    kubernetes_validate.validate(read_definition("service-account.yaml"), "1.34", strict=True)


def test_aws_config_matches_ray_schema_and_is_private():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = read_definition("aws.yaml")
    validate_config(prepare_config(copy.deepcopy(config)))
    assert config["auth_mode"] == "token" and config["provider"]["use_internal_ips"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    types = {
        name: node_type["node_config"] for name, node_type in config["available_node_types"].items()
    }
    assert all(node_type["SecurityGroupIds"] for node_type in types.values())
    assert types["gpu"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    gpu = config["available_node_types"]["gpu"]
    size = "nodes={},cpus={CPU},gpus={GPU}".format(gpu["max_workers"], **gpu["resources"])
    assert config["docker"]["head_run_options"] == [f"--env=AUTOMED_NODES={size}"]


def test_definitions_contain_no_secret_and_dockerfile_sources_exist():
    secret = re.compile(r"AKIA|SECRET_ACCESS|RAY_AUTH_TOKEN|password|0\.0\.0\.0", re.IGNORECASE)
    for file in (*CLUSTERS.iterdir(), *(ROOT / "jobs").iterdir()):
        text = re.sub(r"ecr get-login-password|--password-stdin", "", file.read_text())
        assert not secret.search(text), file
    copies = re.findall(r"^COPY (.*) \S+$", (CLUSTERS / "Dockerfile").read_text(), re.MULTILINE)
    assert copies and all((ROOT / name).exists() for line in copies for name in line.split())
