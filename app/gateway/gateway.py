"""The gateway, which every protocol calls. A request's stages are: resolve, route, admit, call and meter."""

import hashlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import cast

from app.config import Routing
from app.errors import InvalidRequest, ModelNotFound, ModelUnavailable, RoundhouseError, is_outage
from app.gateway.admission import AdmissionController
from app.gateway.backend import Backend, OnStart
from app.gateway.cache import SingleFlightCache
from app.gateway.metering import RequestMeter
from app.gateway.retry import RETRYABLE, RetryPolicy, Suspects, generate_with_retry
from app.gateway.routing import Candidate, RouteDecision, common_decision, decide, turn_and_history
from app.messages import (
    Classification,
    ClassifyRequest,
    Delta,
    DetokenizeRequest,
    GenerateRequest,
    Prompt,
    Result,
    Started,
    Target,
    TokenizeRequest,
    UnaryRequest,
)
from app.metrics import Meter
from app.prompts import MAX_TRUNCATED_SIZE, check_size
from app.registry.state import RegistryClient, RegistrySnapshot, RequestCounts
from app.registry.view import RegistryView

_CACHED_CLASSIFICATIONS = 4096
_MAX_CHARACTERS_PER_TOKEN = 64  # on average, which is far beyond any language


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router or an alias
    decision: RouteDecision | None  # set if a router sent the request there
    started: Started
    deltas: AsyncIterator[Delta]


class Gateway:
    """Sends each request to the deployment that serves its model.

    `generate` and `route` take any name. The other methods take a target that `resolve` returned.
    """

    def __init__(self, view: RegistryView, backends: Mapping[str, Backend], registry: RegistryClient) -> None:
        self.view, self.config, self.registry = view, view.config, registry
        self.meter = Meter()
        self.admission = {
            name: AdmissionController(name, model, view.states[name])
            for name, model in view.config.models.items()
        }
        self._backends = backends
        self._suspects = {name: Suspects() for name in backends}
        self._classifications = SingleFlightCache[Classification](_CACHED_CLASSIFICATIONS)

    def update(self, snapshot: RegistrySnapshot) -> None:
        """Apply what the registry has sent to the view and to each deployment's admission."""
        self.view.update(snapshot)
        for name, admission in self.admission.items():
            admission.update(self.view.states[name], self.view.ingress_replicas)

    def request_counts(self) -> RequestCounts:
        """This ingress replica's running and queued requests."""
        return {name: (admission.running, admission.queued) for name, admission in self.admission.items()}

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Start a generation on the first model that can answer. Leaving the block cancels it.

        Entering waits for the first token, so that an error up to then can still be an HTTP status.
        """
        candidates, generation = [Candidate(request)], None
        async with AsyncExitStack() as stack:
            while generation is None:
                try:
                    chosen = await self.route(candidates)  # this pops it, and leaves any fallbacks
                    generation = await stack.enter_async_context(self._generate_on(chosen))
                except RoundhouseError as error:
                    if not (candidates and (is_outage(error) or isinstance(error, ModelNotFound))):
                        raise
            yield generation

    @asynccontextmanager
    async def _generate_on(self, chosen: Candidate) -> AsyncIterator[Generation]:
        """Admit a request to one model, call that model with retries, and meter the result."""
        name, retry = chosen.request.target.model, self._retry_policy(chosen.request.target)
        request = replace(chosen.request, prompt=self.view.with_system_prompt(name, chosen.request.prompt))
        with RequestMeter(self.meter, name) as meter:
            self._check_sizes(name, request.prompts)
            async with (
                self._admit(name, kinds=("generator", "remote"), priority=request.priority) as on_start,
                aclosing(generate_with_retry(request, retry, self.admission[retry.deployment])) as events,
            ):
                started = cast(Started, await anext(events))
                on_start()
                deltas = cast(AsyncIterator[Delta], events)
                first = await anext(deltas)
                meter.record_first_token(started)
                yield Generation(request, chosen.decision, started, meter.record_deltas(first, deltas))

    async def call(self, request: UnaryRequest[Result]) -> Result:
        """Admit, call and meter a request that has a single result. A retry is admitted again."""
        name, retry = request.target.model, self._retry_policy(request.target)
        with RequestMeter(self.meter, name) as meter:
            while True:
                async with self._admit(name, kinds=(request.kind,)) as on_start:
                    try:
                        async with retry.next_attempt():
                            attempt = replace(request, target=retry.next_target())
                            result = await retry.backend.call(attempt, on_start)
                    except RETRYABLE as error:
                        await retry.recover(error)
                    else:
                        meter.record_result(result)
                        return result

    async def resolve(self, target: Target) -> Target:
        """Check that the name exists, and replace an alias by one of the models behind it."""
        if not self.view.is_servable(target.model):  # it may be newer than our view
            await self.registry.look_up(target.model)
        target = self.view.resolve_alias(target)
        self.view.deployment_of(target.model)  # raises ModelNotFound
        return target

    async def route(self, candidates: list[Candidate], dry_run: bool = False) -> Candidate:
        """Pop candidates until one names a model. A router is replaced by the models of its chosen route.

        The fallbacks stay in `candidates`. A dry run is not metered, and does not skip a model that is down.
        """
        while True:  # routers form no cycles
            candidate = candidates.pop(0)
            request = replace(candidate.request, target=await self.resolve(candidate.request.target))
            candidate, name = replace(candidate, request=request), request.target.model
            if candidate.has_fallback and not dry_run and self.view.is_down(name):
                continue
            if not (routing := self.view.routing(name)):
                return candidate
            decision = await self._ask_router(request, routing)
            candidates[:0] = candidate.expand(decision)
            if not dry_run:
                first_choice = candidates[0].request.target.model
                self.meter.add("routes", router=name, label=decision.label or "", target=first_choice)

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[RouteDecision]]:
        """A router's probabilities for some texts, and its decision for each. A single text's are cached."""
        name = request.target.model
        fingerprint = self.view.fingerprint(name)
        classification = await self._classifications.get(
            key=hashlib.sha256(repr((fingerprint, request)).encode()).digest(),
            compute=lambda: self.call(request),
            should_cache=lambda result: result.fingerprint == fingerprint and len(request.texts) == 1,
        )
        routing, info = cast(Routing, self.view.routing(name)), self.view.info(name)
        return classification, decide(routing, classification, info.min_confidence if info else None)

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        """The token ids that `generate` would run for this prompt."""
        self._check_sizes(target.model, [prompt])
        return await self.call(TokenizeRequest(target, self.view.with_system_prompt(target.model, prompt)))

    async def test_load_adapter(self, target: Target) -> None:
        """Have a replica load an adapter that is not in the catalog yet, by sending it an empty request."""
        assert target.adapter
        async with self._admit(target.adapter.base, kinds=("generator",)) as on_start:
            await self._backends[target.adapter.base].call(DetokenizeRequest(target, []), on_start)

    async def _ask_router(self, request: GenerateRequest, routing: Routing) -> RouteDecision:
        """Classify a request's prompts. If the router is down or overloaded, take its default route."""
        name = request.target.model
        if routing.default is None:
            raise InvalidRequest(f"Router '{name}' only classifies: it has no routes.", "model")
        turns, histories = zip(*map(turn_and_history, request.prompts), strict=True)
        info = self.view.info(name)
        history = "" if info and not info.uses_history else histories[0]  # unused, it would spoil the cache
        try:
            if not self.view.is_down(name):
                query = ClassifyRequest(Target(name), list(turns), True, history, request.router_features)
                _, decisions = await self.classify(query)
                return common_decision(decisions)
        except RoundhouseError as error:
            if not is_outage(error):
                raise
        return RouteDecision(None, 0, False, routing.default, skipped=(name,))

    @asynccontextmanager
    async def _admit(self, name: str, kinds: tuple[str, ...], priority: int = 0) -> AsyncIterator[OnStart]:
        """Check the kind of the model `name`, and hold a slot of its deployment or a place in its queue."""
        arrival = time.monotonic()
        deployment, adapters = self.view.deployment_of(name), self.view.catalog.adapters
        if (kind := self.config.models[deployment].kind) not in kinds:
            raise InvalidRequest(
                f"Model '{name}' is of kind '{kind}'; this route needs kind '{kinds[0]}'.", "model"
            )
        if self.view.draining:
            raise ModelUnavailable("The server is stopping.")
        has_adapters = kind == "generator" and any(entry.base == deployment for entry in adapters.values())
        limit = adapters[name].max_concurrent_requests if name in adapters else None
        fair_share_key = name if has_adapters else None
        async with self.admission[deployment].admit(fair_share_key, limit, priority) as cancel_timeout:

            def on_start() -> None:
                cancel_timeout()
                self.meter.observe("queue_wait_seconds", time.monotonic() - arrival, model=name)

            yield on_start

    def _check_sizes(self, name: str, prompts: Iterable[Prompt]) -> None:
        """Refuse a huge prompt here. The replica has a closer limit, as it knows its vocabulary."""
        if (info := self.view.info(name)) and info.max_length:
            for prompt in prompts:
                check_size(
                    prompt,
                    max(MAX_TRUNCATED_SIZE, _MAX_CHARACTERS_PER_TOKEN * info.max_length),
                    info.max_length,
                )

    def _retry_policy(self, target: Target) -> RetryPolicy:
        return RetryPolicy(target, self._backends, self.view, self.registry, self.meter, self._suspects)
