"""The one path from a request to a model, whatever protocol it came in: find, route, admit, call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from app.api.backends import Backend, OnStart, Registrar
from app.api.directory import Directory
from app.api.routing import Decision, decide, routed_text, unanimous
from app.config import RouterConfig
from app.errors import InvalidRequest, ModelIdentityMismatch
from app.messages import (
    Chat,
    Classification,
    ClassifyRequest,
    Delta,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    Prompt,
    Started,
    Target,
)

Result = TypeVar("Result")
_RETRY_PAUSES_S = (0, 0.1, 0.5)  # after a replica turned out to have other weights than we believed


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router or an alias
    decision: Decision | None  # what sent the request there
    started: Started
    deltas: AsyncIterator[Delta]


class Gateway:
    def __init__(self, directory: Directory, backends: Mapping[str, Backend], registrar: Registrar) -> None:
        self.directory, self.config, self.registrar = directory, directory.config, registrar
        self._backends = backends

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Entering waits for the first token, so that errors up to then can be an HTTP status."""
        target, decision = await self.route(request.target, request.prompts)
        if isinstance(request.prompt, Chat):
            request = replace(request, prompt=self._instructed(target.model, request.prompt))

        async def begin(backend: Backend, expected: Target, on_start: OnStart) -> Generation:
            asked = replace(request, target=expected)
            events = await stack.enter_async_context(aclosing(backend.generate(asked)))
            started = cast(Started, await anext(events))
            on_start()
            deltas = cast(AsyncIterator[Delta], events)
            return Generation(asked, decision, started, _prepend(await anext(deltas), deltas))

        async with self._place(target.model, "generator") as on_start, AsyncExitStack() as stack:
            yield await self._insist(target, begin, on_start)

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        """This and the next two take a target that `resolve` or `route` gave."""
        prompt = self._instructed(target.model, prompt) if isinstance(prompt, Chat) else prompt
        return await self._call(target, "generator", lambda b, t, started: b.tokenize(t, prompt, started))

    async def detokenize(self, target: Target, tokens: list[int]) -> str:
        return await self._call(target, "generator", lambda b, t, started: b.detokenize(t, tokens, started))

    async def embed(self, request: EmbedRequest) -> Embeddings:
        return await self._call(
            request.target, "embedder", lambda b, t, started: b.embed(replace(request, target=t), started)
        )

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[Decision]]:
        classification = await self._call(
            request.target, "router", lambda b, t, started: b.classify(replace(request, target=t), started)
        )
        router = cast(RouterConfig, self.config.models[request.target.model])
        return classification, decide(router, classification)

    async def try_adapter(self, target: Target) -> None:
        """Have a replica load an adapter that is not in the catalog yet."""
        assert target.adapter
        async with self._place(target.adapter.base, "generator") as on_start:
            await self._backends[target.adapter.base].detokenize(target, [], on_start)

    async def resolve(self, target: Target) -> Target:
        """`target`, or what it stands for if it is an alias. An unknown name may just be new."""
        if not self.directory.is_servable(target.model):
            await self.registrar.look_up(target.model)
        target = self.directory.choose(target)
        self.directory.owner(target.model)
        return target

    async def route(self, target: Target, prompts: Sequence[Prompt]) -> tuple[Target, Decision | None]:
        """Follow routers and aliases from `target` to a model that is neither. There are no cycles."""
        target, decision = await self.resolve(target), None
        while isinstance(router := self.config.models.get(target.model), RouterConfig):
            if router.default is None:
                raise InvalidRequest(f"Router '{target.model}' only classifies: it has no routes.", "model")
            request = ClassifyRequest(Target(target.model), list(map(routed_text, prompts)), truncate=True)
            _, decisions = await self.classify(request)
            decision = unanimous(decisions)
            target = await self.resolve(replace(target, model=decision.route or router.default))
        return target, decision

    async def _call(
        self, target: Target, kind: str, call: Callable[[Backend, Target, OnStart], Awaitable[Result]]
    ) -> Result:
        async with self._place(target.model, kind) as on_start:
            return await self._insist(target, call, on_start)

    @asynccontextmanager
    async def _place(self, name: str, kind: str) -> AsyncIterator[OnStart]:
        owner, adapters = self.directory.owner(name), self.directory.catalog.adapters
        if (actual := self.config.models[owner].kind) != kind:
            raise InvalidRequest(
                f"Model '{name}' is of kind '{actual}'; this route needs kind '{kind}'.", "model"
            )
        shared = any(adapter.base == owner for adapter in adapters.values())
        cap = adapters[name].max_concurrent_requests if name in adapters else None
        async with self.directory.gates[owner].admit(name if shared else None, cap) as on_start:
            yield on_start

    async def _insist(
        self, target: Target, call: Callable[[Backend, Target, OnStart], Awaitable[Result]], on_start: OnStart
    ) -> Result:
        """Call a replica with what we believe of `target`. If that was wrong, believe anew and call again."""
        owner = self.directory.owner(target.model)
        backend = self._backends[owner]
        for pause in _RETRY_PAUSES_S[:1] if target.fingerprint else _RETRY_PAUSES_S:
            try:
                return await call(backend, self.directory.expect(target), on_start)
            except ModelIdentityMismatch:
                backend.reconnect()
                await asyncio.sleep(pause)
                await self.registrar.look_up(target.model)
        # Replicas may differ for a while. The name and an adapter's content are still checked.
        return await call(backend, self.directory.expect(target, believe=False), on_start)

    def _instructed(self, name: str, chat: Chat) -> Chat:
        """With the adapter's own system prompt, unless the chat has one."""
        adapter = self.directory.catalog.adapters.get(name)
        if not (adapter and adapter.system_prompt) or any(
            m["role"] in ("system", "developer") for m in chat.messages
        ):
            return chat
        return replace(chat, messages=[{"role": "system", "content": adapter.system_prompt}, *chat.messages])


async def _prepend(first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
    yield first
    async for delta in rest:
        yield delta
