"""The gateway, which every protocol calls. A request's stages are: resolve, route, admit, call and meter."""

import hashlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from app.config import Config, GeneratorConfig, ModelConfig, RouterConfig, Routing, unversioned
from app.errors import InvalidRequest, LoadError, ModelNotFound, ModelUnavailable, RoundhouseError, is_outage
from app.gateway.backend import Backend, OnStart
from app.gateway.cache import SingleFlightCache
from app.gateway.images import fetch_images
from app.gateway.metering import RequestMeter, usage_of
from app.gateway.queue import RequestQueue, Ticket
from app.gateway.records import RecordBuffer
from app.gateway.retry import RetryPolicy, Suspects, generate_with_retry
from app.gateway.routing import (
    Candidate,
    RouteDecision,
    common_decision,
    decide,
    for_images,
    turn_and_history,
)
from app.gateway.teams import TeamPolicy
from app.messages import (
    ChatPrompt,
    Classification,
    ClassifyRequest,
    Delta,
    GenerateRequest,
    ModelInfo,
    Prompt,
    Result,
    Started,
    Target,
    TokenizeRequest,
    UnaryRequest,
)
from app.messages.prompts import MAX_TRUNCATED_SIZE, check_size
from app.metrics import Meter
from app.registry.batches.records import BatchJob
from app.registry.catalog import TeamKey
from app.registry.context import current_request
from app.registry.state import IngressReport, RegistryClient, RegistrySnapshot, RequestCounts
from app.registry.storage import StorageClient
from app.registry.usage import Usage
from app.registry.view import RegistryView

RequestT = TypeVar("RequestT", bound=UnaryRequest[Any])

_CACHED_CLASSIFICATIONS = 4096
_MAX_CHARACTERS_PER_TOKEN = 64  # on average, which is far beyond any language


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router or an alias
    decision: RouteDecision | None  # set if a router sent the request there
    started: Started
    deltas: AsyncIterator[Delta]


@dataclass(frozen=True)
class ModelDescription:
    """What serves a model or an adapter, as its replicas last reported."""

    owner: str  # the model's name, or the name of the adapter's base model
    kind: str  # the model's, or what the adapter does
    config: ModelConfig
    info: ModelInfo | None  # None until it has been loaded
    fingerprint: str | None
    slots: int  # how many requests each replica runs at once


class Gateway:
    """Sends each request to the deployment that serves its model.

    `generate` and `route` take any name. The other methods take a target that `resolve` returned. Each
    acts for the current request's caller.
    """

    def __init__(self, view: RegistryView, backends: Mapping[str, Backend], registry: RegistryClient) -> None:
        self.view, self.registry = view, registry
        self.meter, self.records = Meter(), RecordBuffer(registry, view)
        self._teams = TeamPolicy(view, self.records)
        self.queues: dict[str, RequestQueue] = {}
        self._update_queues()
        self._backends = backends
        self._suspects = defaultdict[str, Suspects](Suspects)
        self._streams = Counter[str | None]()  # the open ones, by the deployment that they began on
        self._classifications = SingleFlightCache[Classification](_CACHED_CLASSIFICATIONS)

    @property
    def config(self) -> Config:
        return self.view.config

    def update(self, snapshot: RegistrySnapshot) -> None:
        """Apply what the registry has sent to the view, each model's queue, and the rate limits."""
        self.view.update(snapshot)
        self._update_queues()
        spending = {ingress: peer.spending for ingress, peer in snapshot.peers.items()}
        self._teams.limiter.update(spending, self.view.catalog.keys)

    def _update_queues(self) -> None:
        view = self.view
        for name in self.queues.keys() - view.states.keys():
            self.queues.pop(name).close()
        for name, config in view.config.models.items():
            state = view.states[name]
            if name not in self.queues:
                self.queues[name] = RequestQueue(name, config, state)
            self.queues[name].update(config, state, view.ingress_replicas, view.requests_elsewhere(name))

    def report(self) -> IngressReport:
        """What this ingress replica tells the registry in a poll."""
        spending, has_unsaved = dict(self._teams.limiter.spent), self.records.has_unsaved
        used = frozenset(
            filter(None, [*self._streams, *(each.deployment for each in self.view.states.values())])
        )
        return IngressReport(self.view.catalog.version, self.request_counts(), spending, has_unsaved, used)

    def request_counts(self) -> RequestCounts:
        """This ingress replica's running and queued requests."""
        return {name: (queue.running, queue.queued) for name, queue in self.queues.items()}

    @property
    def storage(self) -> StorageClient:
        """The files, batch jobs, responses and selections that callers have stored."""
        return self.registry.storage

    def team_keys(self) -> Mapping[str, TeamKey]:
        return self.view.catalog.keys

    def has_stale_keys(self) -> bool:
        return self.view.is_stale

    def first_of_kind(self, kind: str, sparse: bool = False) -> str | None:
        """The first model of a kind that the caller may use."""
        return self.view.first_of_kind(kind, sparse)

    def describe(self, name: str) -> ModelDescription:
        """Describe a model or an adapter. An alias must be resolved first."""
        view, owner = self.view, self.view.owner_of(name)
        config, state = view.config.models[owner], view.states[owner]
        kind = config.kind if owner == name else view.catalog.role(name) or config.kind
        return ModelDescription(owner, kind, config, state.info, view.fingerprint(name), state.max_ongoing)

    async def submit(self, job: BatchJob) -> None:
        """Save a job of the Batch API, and tell the ingress replicas to run it."""
        await self.storage.batches.create(job)
        await self.registry.wake_batches()

    async def count_request(self) -> None:
        """Count a request of any kind towards its key's rate, or raise. Each protocol calls this first."""
        await self._teams.admit_any(current_request())

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Start a generation on the first model that can answer. Leaving the block cancels it.

        Entering waits for the first token, so that an error up to then can still be an HTTP status.
        """
        candidates, generation = [Candidate(request)], None
        async with AsyncExitStack() as stack:
            while generation is None:
                try:
                    chosen = await self.route(candidates)  # the fallbacks stay in `candidates`
                    try:
                        generation = await stack.enter_async_context(self._generate_on(chosen))
                    except ModelNotFound:  # the chosen model was just removed, so resolve the name again
                        candidates = [Candidate(request)]
                except RoundhouseError as error:
                    if not (candidates and (is_outage(error) or isinstance(error, ModelNotFound))):
                        raise
            yield generation

    @asynccontextmanager
    async def _generate_on(self, chosen: Candidate) -> AsyncIterator[Generation]:
        """Admit a request to one model, call that model with retries, and meter the result."""
        context, name = current_request(), chosen.request.target.model
        caller, request = context.caller, self._teams.isolate(context, chosen.request)
        retry = self._retry_policy(request.target)
        queue, ticket = self.queues[retry.owner], self._ticket(name, request.priority)
        with RequestMeter(self.meter, request.target) as meter:
            self._check_sizes(name, request.prompts)
            if isinstance(request.prompt, ChatPrompt) and request.prompt.images:
                request = replace(request, prompt=await self._with_image_files(name, request.prompt))
            async with (
                self._admit(name, ticket, kinds=("generator", "remote")) as on_start,
                aclosing(generate_with_retry(request, retry, queue, ticket)) as events,
            ):
                started = cast(Started, await anext(events))
                on_start()
                meter.record_start(started, partial(self._teams.charge, caller, name))
                rest = cast(AsyncIterator[Delta], events)
                with self._keeping(started.deployment):
                    meter.record_first_token(first := await anext(rest))
                    deltas = meter.record_deltas(first, rest, partial(self._teams.check_not_revoked, caller))
                    yield Generation(request, chosen.decision, started, deltas)

    @contextmanager
    def _keeping(self, deployment: str | None) -> Iterator[None]:
        """Keep the controller from deleting a replaced deployment, as a paused stream resumes there."""
        self._streams += {deployment: 1}
        try:
            yield
        finally:
            self._streams -= {deployment: 1}

    async def call(self, request: UnaryRequest[Result]) -> Result:
        """Answer a request that has a single result, and charge it to the caller."""
        is_first = await self._teams.admit(context := current_request())
        result = await self._call(await self._to_classifier(request))
        if usage := usage_of(result):
            self._teams.charge(context.caller, request.target.model, replace(usage, requests=int(is_first)))
        return result

    async def _call(self, request: UnaryRequest[Result]) -> Result:
        """Admit, call and meter a request that has a single result. A retry is admitted again."""
        name, retry = request.target.model, self._retry_policy(request.target)

        async def attempt() -> AsyncGenerator[Result]:
            async with (
                self._admit(name, self._ticket(name), (request.kind, *request.other_kinds)) as on_start,
                retry.next_attempt(),
            ):
                result = await retry.backend.call(replace(request, target=retry.next_target()), on_start)
            yield result

        with RequestMeter(self.meter, request.target) as meter:
            [result] = [each async for each in retry.run(attempt)]
            meter.record_result(result)
            return result

    async def resolve(self, target: Target, is_routed: bool = False) -> Target:
        """Check that the caller may use a name and that it exists, and replace an alias by one of its models.

        A key that may use a router or an alias may use whatever they choose.
        """
        if not is_routed:
            current_request().caller.check_may_use(target.model)
        if not self.view.is_servable(target.model):  # it may be newer than our view
            await self.registry.look_up(target.model)
        target = self.view.resolve_alias(target)
        self.view.owner_of(target.model)  # raises ModelNotFound
        return target

    async def route(self, candidates: list[Candidate], dry_run: bool = False) -> Candidate:
        """Pop candidates until one names a model. A router is replaced by the models of its chosen route.

        The fallbacks stay in `candidates`. A dry run is not metered, and does not skip a model that is down.
        """
        while True:  # routers form no cycles
            candidate = candidates.pop(0)
            target = await self.resolve(candidate.request.target, is_routed=bool(candidate.decision))
            await self._teams.admit(current_request())
            request = replace(candidate.request, target=target)
            candidate, name = replace(candidate, request=request), request.target.model
            if candidate.has_fallback and not dry_run and self.view.is_down(name):
                continue
            if not (routing := self.view.routing(name)):
                return candidate
            decision = await self._ask_router(request, routing, dry_run)
            if isinstance(request.prompt, ChatPrompt) and request.prompt.images:
                decision = for_images(decision, routing, self._can_see)
            candidates[:0] = candidate.expand(decision)
            if not dry_run:
                first_choice = candidates[0].request.target.model
                self.meter.add("routes", router=name, label=decision.label or "", target=first_choice)

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[RouteDecision]]:
        """A router's probabilities for some texts, and its decision for each, charged to the caller."""
        await self._teams.admit(context := current_request())
        classification, decisions = await self._classify(request, dry_run=False)
        self._teams.charge(context.caller, request.target.model, Usage(1, classification.tokens))
        return classification, decisions

    async def _classify(
        self, request: ClassifyRequest, dry_run: bool
    ) -> tuple[Classification, list[RouteDecision]]:
        """Classify and decide, and log the decisions if the router does. A single text's result is cached."""
        context, name = current_request(), request.target.model
        asked = await self._to_classifier(request)
        fingerprint = self.view.fingerprint(asked.target.model)
        # A live request must not wait for an offline request's result, as that may get no slot for long.
        scope = self._teams.cache_scope(context.caller), context.is_offline
        classification = await self._classifications.get(
            key=hashlib.sha256(repr((fingerprint, scope, asked)).encode()).digest(),
            compute=lambda: self._call(asked),
            should_cache=lambda result: result.fingerprint == fingerprint and len(request.texts) == 1,
        )
        self.view.owner_of(name)  # raises ModelNotFound if it was removed meanwhile
        routing, router = self.view.routing(name) or Routing(), self.config.routers.get(name)
        if router and router.classifier and (unknown := routing.routes.keys() - set(classification.labels)):
            raise LoadError(
                f"'{name}' has a route for '{min(unknown)}', which is no label of '{router.classifier}'."
            )
        decisions = decide(routing, classification)
        if router and router.decision_log and not dry_run:
            log = partial(self.records.add_decision, context.caller, request)
            decisions = list(map(log, request.texts, decisions))
        return classification, decisions

    async def _to_classifier(self, request: RequestT) -> RequestT:
        """Address a request to a router's `classifier`, if its model is a router that has one."""
        model = self.config.models.get(request.target.model)
        if not (isinstance(model, RouterConfig) and model.classifier and request.kind != "generator"):
            return request
        target = await self.resolve(Target(model.classifier, request.target.fingerprint), is_routed=True)
        return replace(request, target=target)

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        """The token ids that `generate` would run for this prompt."""
        self._check_sizes(target.model, [prompt])
        if isinstance(prompt, ChatPrompt) and prompt.images:
            prompt = await self._with_image_files(target.model, prompt)
        salt = self._teams.cache_scope(current_request().caller)
        return await self.call(
            TokenizeRequest(target, self.view.with_system_prompt(target.model, prompt), salt)
        )

    async def trial_load(self, owner: str, request: UnaryRequest[Result]) -> Result:
        """Send a request for weights that are not in the catalog yet, to see whether a replica loads them."""
        # Use a separate queue key, so that a flood for this adapter cannot block its update.
        ticket = Ticket(f"{request.target.model}@", key=self._teams.fair_share_key(current_request().caller))
        async with self._admit(owner, ticket, kinds=(request.kind, *request.other_kinds)) as on_start:
            return await self._backends[owner].call(request, on_start)

    async def _ask_router(self, request: GenerateRequest, routing: Routing, dry_run: bool) -> RouteDecision:
        """Classify a request's prompts. Only `when_unavailable: default` lets them pass unclassified."""
        name = request.target.model
        if routing.default is None:
            raise InvalidRequest(f"Router '{name}' only classifies: it has no routes.", "model")
        turns, histories = zip(*map(turn_and_history, request.prompts), strict=True)
        info = self.view.info(name)
        history = "" if info and not info.uses_history else histories[0]  # for more cache hits
        may_skip = self.config.routers[name].when_unavailable == "default"
        try:
            if not (may_skip and self.view.is_down(name)):
                query = ClassifyRequest(Target(name), list(turns), True, history, request.router_features)
                _, decisions = await self._classify(query, dry_run)
                return common_decision(decisions)
        except RoundhouseError as error:
            if not (may_skip and is_outage(error)):
                raise
        return RouteDecision(None, 0, False, routing.default, skipped=(name,))

    def _can_see(self, name: str) -> bool:
        """Whether a name may take images. A remote model may, and so may one that has never been loaded."""
        if weights := self.view.catalog.aliases.get(name):
            return all(self._can_see(model) for model, weight in weights.items() if weight)
        if routing := self.view.routing(name):
            routes = filter(None, [*routing.routes.values(), routing.default])
            return any(self._can_see(model) for route in routes for model in route.models)
        if not self.view.is_servable(name):
            return True
        model = self.describe(name)
        if isinstance(model.config, GeneratorConfig) and not model.config.images.max_per_request:
            return False
        return not model.info or model.info.takes_images is not False

    async def _with_image_files(self, name: str, chat: ChatPrompt) -> ChatPrompt:
        """Check and fetch the images of a chat for a local model. A remote one gets them as they came."""
        if not isinstance(config := self.describe(name).config, GeneratorConfig):
            return chat
        if not self._can_see(name):
            raise InvalidRequest(f"The request has an image, but model '{name}' takes text only.", "messages")
        return await fetch_images(chat, config.images, self.config.max_request_mib)

    def _ticket(self, name: str, priority: int = 0) -> Ticket:
        """The caller's claim on a slot for the model `name`."""
        context, adapter = current_request(), self.view.catalog.adapter(name)
        limit = adapter and adapter.max_concurrent_requests
        own_limit = math.ceil(limit / self.view.ingress_replicas) if limit else math.inf
        key = self._teams.fair_share_key(context.caller)
        return Ticket(unversioned(name), own_limit, priority, key, context.is_offline)

    @asynccontextmanager
    async def _admit(self, name: str, ticket: Ticket, kinds: tuple[str, ...]) -> AsyncIterator[OnStart]:
        """Check the kind of the model `name`, and hold a slot of its owner or a place in its queue."""
        arrival, owner = time.monotonic(), self.view.owner_of(name)
        kind = self.config.models[owner].kind
        # Only the replica knows all that an encoder's adapter can do.
        is_left_to_replica = owner != name and "generator" not in (kind, kinds[0])
        if kind not in kinds and not is_left_to_replica:
            message = f"Model '{name}' is of kind '{self.describe(name).kind}'"
            raise InvalidRequest(f"{message}; this route needs kind '{kinds[0]}'.", "model")
        if self.view.draining:
            raise ModelUnavailable("The server is stopping.")
        async with (queue := self.queues[owner]).admit(ticket):

            def on_start() -> None:
                queue.start(ticket)
                if not ticket.is_offline:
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
