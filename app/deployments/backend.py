"""The ingress's side of the calls to one model's deployment."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, cast

from ray import serve
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from app.deployments.batching import IngressBatcher
from app.errors import ModelFault, ModelUnavailable, ReplicaLost, RoundhouseError
from app.gateway.backend import OnStart
from app.messages import Delta, GenerateRequest, Result, Started, UnaryRequest

logger = logging.getLogger("ray.serve")
_BACKPRESSURE_WAIT_S = 0.01


class RayBackend:
    """A `Backend` that calls a deployment through its Ray Serve handle."""

    def __init__(self, name: str, handle: DeploymentHandle[Any]) -> None:
        self.replicas = 1
        self._name = name
        self._handle = handle.options(stream=True)
        self._batcher = IngressBatcher(partial(self._call, "encode"))

    def reconnect(self) -> None:
        if self._handle.deployment_name != self._name:  # Serve itself keeps a handle's replicas up to date
            handle = serve.get_deployment_handle(self._name, self._handle.app_name)
            self._handle = handle.options(stream=True)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta]:
        return self._stream("generate", request)

    async def call(self, request: UnaryRequest[Result], on_start: OnStart) -> Result:
        if request.kind == "generator":  # it tokenizes or detokenizes
            return cast(Result, await self._call("call", request, on_start))
        return cast(Result, await self._batcher.submit(request, on_start, self.replicas))

    async def _call(self, method: str, argument: Any, on_start: OnStart) -> Any:
        async with aclosing(self._stream(method, argument)) as items:
            await anext(items)  # ACCEPTED
            on_start()
            [result] = [item async for item in items]
        return result

    async def _stream(self, method: str, argument: Any) -> AsyncGenerator[Any]:
        """Yield the items of a replica's method, with Ray's errors translated into ours."""
        while True:
            response = getattr(self._handle, method).remote(argument)
            try:
                async for item in response:
                    if isinstance(item, RoundhouseError):
                        raise item
                    yield item
                return
            except BackPressureError:
                # Admission found room, but Ray also counts the requests on their way to a free slot.
                await asyncio.sleep(_BACKPRESSURE_WAIT_S)
            except (asyncio.CancelledError, GeneratorExit):
                with suppress(BackPressureError, DeploymentUnavailableError):  # it never left the handle
                    response.cancel()
                raise
            except RoundhouseError:
                response.cancel()
                raise
            except DeploymentUnavailableError:
                raise ModelUnavailable(
                    f"Model '{self._name}' failed to load; /status has the cause."
                ) from None
            except (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError):
                raise ReplicaLost(f"The replica of '{self._name}' died with this request.") from None
            except Exception as error:
                logger.exception("A call to '%s' failed.", self._name)
                raise ModelFault(f"Model '{self._name}' failed. The server's log has the cause.") from error
