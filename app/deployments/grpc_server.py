"""Starts the gRPC server of an ingress replica, on the host and with the certificate that HTTP has."""

import asyncio
from pathlib import Path

from ray.serve._private.utils import asyncio_grpc_exception_handler
from ray.serve.config import HTTPOptions

from app.gateway.gateway import Gateway
from app.grpc.server import GrpcServer
from app.registry.keys import ApiKeys


async def start_grpc_server(gateway: Gateway, keys: ApiKeys, http: HTTPOptions, port: int) -> GrpcServer:
    tls = None
    if http.ssl_keyfile and http.ssl_certfile:
        tls = Path(http.ssl_keyfile).read_bytes(), Path(http.ssl_certfile).read_bytes()
    # Serve may use gRPC on another event loop, and the two then log errors that mean nothing.
    asyncio.get_running_loop().set_exception_handler(asyncio_grpc_exception_handler)
    server = GrpcServer(gateway, keys)
    await server.start(http.host or "127.0.0.1", port, tls)
    return server
