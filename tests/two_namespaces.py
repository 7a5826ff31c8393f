"""A Ray cluster of two nodes, each in its own network namespace, that trains one model.

`test_rendezvous` runs this module as PID 1 of new PID, mount, UTS and network namespaces.
The kernel removes every process and the veth pair when PID 1 exits.
"""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from automed.execution import apply_local_ray_settings, create_ray_directory

HEAD_IP, WORKER_IP = "192.0.2.1", "192.0.2.2"  # reserved for documentation, by RFC 5737
HOSTNAME = "automed-node"


def configure_interface(name, ip_address):
    commands = f"link set lo up\naddress add {ip_address}/30 dev {name}\nlink set {name} up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    assert {name for _, name in socket.if_nameindex()} == {"lo", name}
    assert subprocess.check_output(["ip", "route", "show", "default"]) == b""
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"


@contextmanager
def start_node(ray_directory, ip_address, gcs_address=None):
    with apply_local_ray_settings(ray_directory):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
        parameters = RayParams(
            node_ip_address=ip_address,
            gcs_address=gcs_address,
            num_cpus=1,
            num_gpus=0,
            object_store_memory=128 * 2**20,
            temp_dir=str(ray_directory),
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
        yield Node(parameters, head=gcs_address is None, shutdown_at_exit=False, spawn_reaper=False)


def run_worker(ray_directory):
    print(flush=True)  # the namespace exists
    gcs_address = input()  # and has its end of the veth pair
    configure_interface("worker0", WORKER_IP)
    with start_node(ray_directory, WORKER_IP, gcs_address):
        sys.stdin.read()


def run_head(directory):
    assert os.getpid() == 1, "this module must run in new namespaces"
    socket.sethostname(HOSTNAME)
    (directory / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {HOSTNAME}\n")  # as on Debian
    subprocess.run(["mount", "--bind", directory / "hosts", "/etc/hosts"], check=True)
    with create_ray_directory() as ray_directory:
        worker = subprocess.Popen(
            ["unshare", "--net", sys.executable, "-m", __spec__.name, "worker", ray_directory],
            env=os.environ | {"AUTOMED_CACHE": str(directory / "worker_cache")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        worker.stdout.readline()
        link = f"link add head0 type veth peer name worker0 netns {worker.pid}"
        subprocess.run(["ip", *link.split()], check=True)
        configure_interface("head0", HEAD_IP)
        with start_node(ray_directory, HEAD_IP) as head:
            print(head.gcs_address, file=worker.stdin, flush=True)
            train_on_both_nodes(head, directory)


def train_on_both_nodes(head, directory):
    import automed
    from tests.helpers import wait_until

    wait_until(lambda: len(head.get_gcs_client().get_all_node_info()) == 2)
    settings = {"backbone": "test_resnet", "pretrained": False, "resolution": 32, "epochs": 2}
    settings |= {"precision": "fp32"}
    automed.train(
        "timm_finetune", set=settings, workers=2, address=head.gcs_address, storage=directory
    )


if __name__ == "__main__":
    {"head": run_head, "worker": run_worker}[sys.argv[1]](Path(sys.argv[2]))
