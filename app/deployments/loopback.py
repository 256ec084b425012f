"""Keeps the ports of a local Ray's replicas off the network."""

import ipaddress
from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def confine_to_loopback() -> None:
    """Patch how Serve opens this replica's ports, for which it has no settings.

    Call this in a constructor: Serve opens the ports once that returns.
    """
    node = ray.util.get_node_ip_address()
    if not ipaddress.ip_address(node).is_loopback:
        return

    def add_grpc_port(server: Any, everywhere: str) -> Any:
        """Listen on loopback only. If that is the node's address, no caller can be anywhere else."""
        return add_port_to_grpc_server(server, f"{node}:0")

    vars(replica).update(add_port_to_grpc_server=add_grpc_port)
