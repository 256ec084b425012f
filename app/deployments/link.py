"""The ingress's end of the calls to one model's deployment."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, cast

from ray import serve
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from app.deployments.batching import Batcher
from app.errors import ModelFault, ModelUnavailable, ReplicaLost, RoundhouseError
from app.gateway.backend import OnStart
from app.messages import (
    Classification,
    ClassifyRequest,
    Delta,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    Prompt,
    RerankRequest,
    Scores,
    Started,
    Target,
)

logger = logging.getLogger("ray.serve")
_BURST_PAUSE_S = 0.01


class Link:
    """A Backend over a Ray handle."""

    def __init__(self, name: str, handle: DeploymentHandle[Any]) -> None:
        self.replicas = 1
        self._name = name
        self._handle = handle.options(stream=True)
        self._batcher = Batcher(lambda requests, on_start: self._call("encode", on_start, requests))

    def reconnect(self) -> None:
        if self._handle.deployment_name != self._name:  # Serve itself keeps a handle's replicas up to date
            handle = serve.get_deployment_handle(self._name, self._handle.app_name)
            self._handle = handle.options(stream=True)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta]:
        return self._stream("generate", request)

    async def tokenize(self, target: Target, prompt: Prompt, on_start: OnStart) -> list[int]:
        tokens: list[int] = await self._call("tokenize", on_start, target, prompt)
        return tokens

    async def detokenize(self, target: Target, tokens: list[int], on_start: OnStart) -> str:
        text: str = await self._call("detokenize", on_start, target, tokens)
        return text

    async def embed(self, request: EmbedRequest, on_start: OnStart) -> Embeddings:
        return cast(Embeddings, await self._batcher.submit(request, on_start, self.replicas))

    async def rerank(self, request: RerankRequest, on_start: OnStart) -> Scores:
        return cast(Scores, await self._batcher.submit(request, on_start, self.replicas))

    async def classify(self, request: ClassifyRequest, on_start: OnStart) -> Classification:
        return cast(Classification, await self._batcher.submit(request, on_start, self.replicas))

    async def _call(self, method: str, on_start: OnStart, *args: Any) -> Any:
        async with aclosing(self._stream(method, *args)) as items:
            await anext(items)
            on_start()
            [result] = [item async for item in items]
        return result

    async def _stream(self, method: str, *args: Any) -> AsyncGenerator[Any]:
        while True:
            response = getattr(self._handle, method).remote(*args)
            try:
                async for item in response:
                    if isinstance(item, RoundhouseError):
                        raise item
                    yield item
                return
            except BackPressureError:
                # The gate found room. Ray's count also has the requests on their way to a free slot.
                await asyncio.sleep(_BURST_PAUSE_S)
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
