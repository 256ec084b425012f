"""The gateway, which every protocol calls. A request's stages are: resolve, route, admit, call and meter."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from app.config import Config, GeneratorConfig, ModelConfig, unversioned
from app.errors import InvalidRequest, ModelNotFound, ModelUnavailable, RoundhouseError, is_outage
from app.gateway.backend import Backend, OnStart
from app.gateway.capture import ChatCapture
from app.gateway.images import fetch_images
from app.gateway.metering import RequestMeter, usage_of
from app.gateway.queue import RequestQueue, Ticket
from app.gateway.records import RecordBuffer
from app.gateway.request_log import RequestLog
from app.gateway.resolver import Resolver
from app.gateway.retry import RetryPolicy, Suspects, generate_with_retry
from app.gateway.routing import (
    Candidate,
    RouteDecision,
)
from app.gateway.teams import TeamPolicy
from app.messages import (
    ChatPrompt,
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
from app.registry.request_record import RequestRecord
from app.registry.state import IngressReport, RegistryClient, RegistrySnapshot, RequestCounts
from app.registry.storage import StorageClient
from app.registry.view import RegistryView

_MAX_CHARACTERS_PER_TOKEN = 64  # on average, which is far beyond any language


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router or an alias
    decision: RouteDecision | None  # set if a router sent the request there
    started: Started
    deltas: AsyncIterator[Delta]
    capture: ChatCapture | None = None  # set if its answer will be kept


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
        self.meter, self.records = Meter(), RecordBuffer(registry)
        self._teams = TeamPolicy(view, self.records)
        self.queues: dict[str, RequestQueue] = {}
        self._update_queues()
        self._backends = backends
        self._suspects = defaultdict[str, Suspects](Suspects)
        self._streams = Counter[str | None]()  # the open ones, by the deployment that they began on
        self._resolver = resolver = Resolver(
            view, registry, self._teams, self.meter, self.records, self._call
        )
        self.resolve, self.route, self.classify = resolver.resolve, resolver.route, resolver.classify
        self.request_log = RequestLog(self.records)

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
        with RequestMeter(self.meter, request, context.record, retry) as meter:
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
                    if capture := ChatCapture.begin(request, self.view):
                        deltas = capture.collect(deltas, self.records.add_capture)
                    yield Generation(request, chosen.decision, started, deltas, capture)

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
        result = await self._call(await self._resolver.to_classifier(request), context.record)
        if usage := usage_of(result):
            self._teams.charge(context.caller, request.target.model, replace(usage, requests=int(is_first)))
        return result

    async def _call(self, request: UnaryRequest[Result], record: RequestRecord) -> Result:
        """Admit, call and meter a request that has a single result. A retry is admitted again."""
        name, retry = request.target.model, self._retry_policy(request.target)

        async def attempt() -> AsyncGenerator[Result]:
            async with (
                self._admit(name, self._ticket(name), (request.kind, *request.other_kinds)) as on_start,
                retry.next_attempt(),
            ):

                def begin() -> None:
                    on_start()
                    record.enter("compute")

                result = await retry.backend.call(replace(request, target=retry.next_target()), begin)
            yield result

        with RequestMeter(self.meter, request, record, retry) as meter:
            [result] = [each async for each in retry.run(attempt)]
            meter.record_result(result)
            return result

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

    async def _with_image_files(self, name: str, chat: ChatPrompt) -> ChatPrompt:
        """Check and fetch the images of a chat for a local model. A remote one gets them as they came."""
        if not isinstance(config := self.describe(name).config, GeneratorConfig):
            return chat
        if not self._resolver.can_see(name):
            raise InvalidRequest(f"The request has an image, but model '{name}' takes text only.", "messages")
        (record := current_request().record).enter("fetch_images")
        chat = await fetch_images(chat, config.images, self.config.max_request_mib)
        record.enter("queue")
        return chat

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
