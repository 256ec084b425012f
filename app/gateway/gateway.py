"""The one path from a request to a model, whatever protocol it came in: find, route, admit, call."""

import hashlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import cast

from app.config import Routing
from app.errors import InvalidRequest, ModelNotFound, RoundhouseError, is_outage
from app.gateway.backend import Backend, Registrar
from app.gateway.cache import Memo
from app.gateway.caller import Caller
from app.gateway.directory import Directory
from app.gateway.generation import Generation, Run
from app.gateway.routing import Decision, decide, turn_and_history, unanimous, with_params
from app.messages import (
    Chat,
    Classification,
    ClassifyRequest,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    Prompt,
    RerankRequest,
    Scores,
    Target,
)
from app.metrics import Meter

_CACHED_DECISIONS = 4096


class Gateway:
    """But for `generate` and `route`, its methods take a target that `resolve` gave."""

    def __init__(self, directory: Directory, backends: Mapping[str, Backend], registrar: Registrar) -> None:
        self.directory, self.config, self.registrar = directory, directory.config, registrar
        self.meter = Meter()
        self._caller = Caller(directory, backends, registrar, self.meter)
        self._classifications: Memo[Classification] = Memo(_CACHED_DECISIONS)

    async def resolve(self, target: Target) -> Target:
        """`target`, or what it stands for if it is an alias. An unknown name may just be new."""
        if not self.directory.is_servable(target.model):
            await self.registrar.look_up(target.model)
        target = self.directory.choose(target)
        self.directory.owner(target.model)
        return target

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Entering waits for the first token, so that errors up to then can be an HTTP status."""
        async with AsyncExitStack() as stack:
            yield await self._begin(request, None, stack)

    async def route(self, request: GenerateRequest) -> tuple[GenerateRequest, Decision | None]:
        """The request as its first choice of model would get it."""
        request, decision = replace(request, target=await self.resolve(request.target)), None
        while routing := self.directory.routing(request.target.model):
            decision = await self._judge(request, routing)
            assert decision.route
            target = await self.resolve(replace(request.target, model=decision.route.model))
            request = with_params(replace(request, target=target), decision.route.params)
        return request, decision

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        prompt = self.directory.instructed(target.model, prompt) if isinstance(prompt, Chat) else prompt
        return await self._caller.call(target, "generator", lambda b, t, start: b.tokenize(t, prompt, start))

    async def detokenize(self, target: Target, tokens: list[int]) -> str:
        return await self._caller.call(
            target, "generator", lambda b, t, start: b.detokenize(t, tokens, start)
        )

    async def embed(self, request: EmbedRequest) -> Embeddings:
        return await self._caller.call(
            request.target, "embedder", lambda b, t, start: b.embed(replace(request, target=t), start)
        )

    async def rerank(self, request: RerankRequest) -> Scores:
        return await self._caller.call(
            request.target, "reranker", lambda b, t, start: b.rerank(replace(request, target=t), start)
        )

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[Decision]]:
        name = request.target.model
        believed = self.directory.fingerprint(name)
        key = hashlib.sha256(repr((believed, request)).encode()).digest()
        classification = await self._classifications.get(
            key,
            lambda: self._caller.call(
                request.target, "router", lambda b, t, start: b.classify(replace(request, target=t), start)
            ),
            keep=lambda result: result.fingerprint == believed and len(request.texts) == 1,
        )
        routing, info = cast(Routing, self.directory.routing(name)), self.directory.info(name)
        return classification, decide(routing, classification, info.min_confidence if info else None)

    async def try_adapter(self, target: Target) -> None:
        """Have a replica load an adapter that is not in the catalog yet."""
        assert target.adapter
        async with self._caller.place(target.adapter.base, "generator") as on_start:
            await self._caller.backends[target.adapter.base].detokenize(target, [], on_start)

    async def _begin(
        self, request: GenerateRequest, decision: Decision | None, stack: AsyncExitStack
    ) -> Generation:
        """Follow routers, which form no cycles, to the first model that can answer."""
        request = replace(request, target=await self.resolve(request.target))
        if not (routing := self.directory.routing(request.target.model)):
            run = Run(self.directory, self._caller, self.meter, request)
            return await stack.enter_async_context(run.open(decision))
        passed_over = decision.passed_over if decision else ()
        decision = await self._judge(request, routing)
        assert decision.route
        labels = {
            "router": request.target.model,
            "label": decision.label or "",
            "target": decision.route.model,
        }
        self.meter.add("routes", 1, **labels)
        *preferred, last = decision.route.models
        request, passed_over = with_params(request, decision.route.params), passed_over + decision.passed_over

        async def ask(model: str) -> Generation:
            sent = replace(request, target=replace(request.target, model=model))
            return await self._begin(sent, replace(decision, passed_over=passed_over), stack)

        for model in preferred:
            try:
                chosen = (await self.resolve(replace(request.target, model=model))).model
                if not self.directory.is_down(chosen):
                    return await ask(chosen)
            except RoundhouseError as error:
                if not (is_outage(error) or isinstance(error, ModelNotFound)):
                    raise
            passed_over += (model,)
        return await ask(last)

    async def _judge(self, request: GenerateRequest, routing: Routing) -> Decision:
        name = request.target.model
        if routing.default is None:
            raise InvalidRequest(f"Router '{name}' only classifies: it has no routes.", "model")
        turns, histories = zip(*map(turn_and_history, request.prompts), strict=True)
        info = self.directory.info(name)
        history = "" if info and not info.uses_history else histories[0]  # or no decision would be met twice
        try:
            if not self.directory.is_down(name):
                asked = ClassifyRequest(Target(name), list(turns), True, history, request.router_features)
                return unanimous((await self.classify(asked))[1])
        except RoundhouseError as error:
            if not is_outage(error):
                raise
        return Decision(None, 0, False, routing.default, passed_over=(name,))
