"""Ray Train's torch backend, with the rendezvous store bound to the node's own address.

By default, torch listens on every interface, and Gloo binds the address that the hostname
resolves to. That is 127.0.1.1 on Debian, which other nodes cannot reach.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig
from torch import distributed

from automed.execution import ray_compat

_open_stores: list[distributed.Store] = []  # the server must outlive the call that starts it


class BoundTorchConfig(TorchConfig):
    """Selects the backend that listens only on the node's address."""

    @property
    def backend_cls(self) -> type:
        return _BoundBackend


class _BoundBackend(ray_compat.get_torch_backend_class()):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        store_address, world_size = worker_group.execute_single(0, _start_store), len(worker_group)
        join_calls = [
            worker_group.execute_single_async(
                rank,
                _join_process_group,
                store_address,
                backend_config.backend,
                rank,
                world_size,
                backend_config.timeout_s,
            )
            for rank in range(world_size)
        ]
        ray.get(join_calls)


def _start_store() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family)
    port = server.getsockname()[1]
    store = distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    _open_stores.append(store)
    return host, port


def _select_interface(node_address: str) -> None:
    """Bind Gloo and NCCL to the interface that has `node_address`, unless the user chose one."""
    ip_addresses = {info[4][0] for info in socket.getaddrinfo(node_address, None)}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address in ip_addresses for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", it is a prefix


def _join_process_group(
    store_address: tuple[str, int], backend: str, rank: int, world_size: int, timeout_seconds: int
) -> None:
    _select_interface(ray.util.get_node_ip_address())
    store, timeout = distributed.TCPStore(*store_address), timedelta(seconds=timeout_seconds)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout
    )
