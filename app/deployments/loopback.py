"""Keeps a replica of a local Ray off the network."""

import ipaddress

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def confine_to_loopback() -> None:
    """Call this in a constructor.

    Once the constructor returns, Serve opens the replica's gRPC port on every interface, and has no setting
    for that. On a node whose address is loopback, no caller can be anywhere else.
    """
    node = ray.util.get_node_ip_address()
    if ipaddress.ip_address(node).is_loopback:
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(
            server, f"{node}:0"
        )
