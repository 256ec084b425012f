"""The gRPC server: LocalAI's backend service, the standard health service, and reflection."""

import asyncio
import math

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from app.admin.status import Status
from app.errors import LoadError
from app.gateway.gateway import Gateway
from app.grpc import backend_pb2
from app.grpc.calls import CallRunner
from app.grpc.reading import KeylessServices
from app.grpc.service import BackendService
from app.registry.keys import ApiKeys

SERVICE = backend_pb2.DESCRIPTOR.services_by_name["Backend"]
_HEALTH_PERIOD_S = 0.5
_LAST_WRITES_S = 1  # the time left at shutdown to send the statuses of calls that have just ended


class GrpcServer:
    """Serves a gateway over gRPC, on the running event loop."""

    def __init__(self, gateway: Gateway, keys: ApiKeys) -> None:
        config, self._status = gateway.config, Status(gateway)
        options = {
            "grpc.max_receive_message_length": min(math.ceil(config.max_request_mib * 2**20), 2**31 - 1),
            "grpc.so_reuseport": 1,  # the ingress replicas on one node share the port
            "grpc.http2.bdp_probe": 0,  # or gRPC would take in megabytes of each request that is not read
        }
        keyless = KeylessServices(health.SERVICE_NAME, reflection.SERVICE_NAME)
        self._server = grpc.aio.server(options=list(options.items()), interceptors=[keyless])
        self._calls = CallRunner(gateway, keys)
        handlers = {
            name: self._calls.handler(
                name, method, GetMessageClass(SERVICE.methods_by_name[name].input_type), name != "Health"
            )
            for name, method in BackendService(gateway).methods.items()
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def start(
        self, host: str, port: int, key_and_certificate: tuple[bytes, bytes] | None = None
    ) -> int:
        """Listen on an address, with TLS if there is a certificate, and return the port."""
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if key_and_certificate:
                credentials = grpc.ssl_server_credentials([key_and_certificate])
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            tls = ", or its TLS key is encrypted or not the certificate's" if key_and_certificate else ""
            raise LoadError(
                f"gRPC cannot listen on {address}: the port is taken or forbidden{tls}."
            ) from None
        await self._set_health()
        await self._server.start()
        self._health_task = asyncio.create_task(self._follow_health())
        return port

    async def stop(self, timeout_s: float) -> None:
        """Refuse new calls, and wait for the open ones, except health watches, which never end."""
        self._health_task.cancel()
        await self._health.enter_graceful_shutdown()
        stopping = asyncio.create_task(self._server.stop(timeout_s))
        await self._calls.drain()
        await asyncio.gather(stopping, self._server.stop(_LAST_WRITES_S))

    async def _follow_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_PERIOD_S)
            await self._set_health()

    async def _set_health(self) -> None:
        is_ready = self._status.readiness()["ready"]
        status = HealthCheckResponse.SERVING if is_ready else HealthCheckResponse.NOT_SERVING
        for service in (health.OVERALL_HEALTH, SERVICE.full_name):
            await self._health.set(service, status)
