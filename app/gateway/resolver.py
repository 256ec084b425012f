"""Resolves the name in a request, through aliases and routers, to the model that answers it."""

import hashlib
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from app.config import GeneratorConfig, RouterConfig, Routing
from app.errors import InvalidRequest, LoadError, RoundhouseError, is_outage
from app.gateway.cache import SingleFlightCache
from app.gateway.capture import capture_decision
from app.gateway.records import RecordBuffer
from app.gateway.routing import (
    Candidate,
    RouteDecision,
    common_decision,
    decide,
    for_images,
    turn_and_history,
)
from app.gateway.teams import TeamPolicy
from app.messages import ChatPrompt, Classification, ClassifyRequest, GenerateRequest, Target, UnaryRequest
from app.metrics import Meter
from app.registry.context import current_request
from app.registry.request_record import RequestRecord
from app.registry.state import RegistryClient
from app.registry.usage import Usage
from app.registry.view import RegistryView

RequestT = TypeVar("RequestT", bound=UnaryRequest[Any])
CallClassifier = Callable[[ClassifyRequest, RequestRecord], Coroutine[Any, Any, Classification]]

_CACHED_CLASSIFICATIONS = 4096


class Resolver:
    """The gateway's first two stages, resolving and routing. It acts for the current request's caller."""

    def __init__(
        self,
        view: RegistryView,
        registry: RegistryClient,
        teams: TeamPolicy,
        meter: Meter,
        records: RecordBuffer,
        call: CallClassifier,
    ) -> None:
        self._view, self._registry, self._teams = view, registry, teams
        self._meter, self._records, self._call = meter, records, call
        self._classifications = SingleFlightCache[Classification](_CACHED_CLASSIFICATIONS)

    async def resolve(self, target: Target, is_routed: bool = False) -> Target:
        """Check that the caller may use a name and that it exists, and replace an alias by one of its models.

        A key that may use a router or an alias may use whatever they choose.
        """
        context = current_request()
        context.record.pass_through(target.model)
        if not is_routed:
            context.caller.check_may_use(target.model)
        target = await self._look_up(target)
        context.record.pass_through(target.model)
        return target

    async def _look_up(self, target: Target) -> Target:
        if not self._view.is_servable(target.model):  # it may be newer than our view
            await self._registry.look_up(target.model)
        target = self._view.resolve_alias(target)
        self._view.owner_of(target.model)  # raises ModelNotFound
        return target

    async def route(self, candidates: list[Candidate], dry_run: bool = False) -> Candidate:
        """Pop candidates until one names a model. A router is replaced by the models of its chosen route.

        The fallbacks stay in `candidates`. A dry run is not metered, and does not skip a model that is down.
        """
        context = current_request()
        while True:  # routers form no cycles
            candidate = candidates.pop(0)
            target = await self.resolve(candidate.request.target, is_routed=bool(candidate.decision))
            await self._teams.admit(context)
            request = replace(candidate.request, target=target)
            candidate, name = replace(candidate, request=request), request.target.model
            if candidate.has_fallback and not dry_run and self._view.is_down(name):
                continue
            if not (routing := self._view.routing(name)):
                return candidate
            context.record.enter("route")
            decision = await self._ask_router(request, routing, dry_run)
            context.record.label = decision.label
            if isinstance(request.prompt, ChatPrompt) and request.prompt.images:
                decision = for_images(decision, routing, self.can_see)
            candidates[:0] = candidate.expand(decision)
            if not dry_run:
                first_choice = candidates[0].request.target.model
                self._meter.add("routes", router=name, label=decision.label or "", target=first_choice)

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[RouteDecision]]:
        """A router's probabilities for some texts, and its decision for each, charged to the caller."""
        await self._teams.admit(context := current_request())
        classification, decisions = await self._classify(request, record := context.record, dry_run=False)
        self._teams.charge(context.caller, request.target.model, usage := Usage(1, classification.tokens))
        if not record.model:  # the cache answered
            record.operation, record.model, record.usage = "classify", request.target.model, usage
            record.fingerprint = classification.fingerprint
        return classification, decisions

    async def to_classifier(self, request: RequestT) -> RequestT:
        """Address a request to a router's `classifier`, if its model is a router that has one."""
        model = self._view.config.models.get(request.target.model)
        if not (isinstance(model, RouterConfig) and model.classifier and request.kind != "generator"):
            return request
        return replace(
            request, target=await self._look_up(Target(model.classifier, request.target.fingerprint))
        )

    def can_see(self, name: str) -> bool:
        """Whether a name may take images. A remote model may, and so may one that has never been loaded."""
        view = self._view
        if weights := view.catalog.aliases.get(name):
            return all(self.can_see(model) for model, weight in weights.items() if weight)
        if routing := view.routing(name):
            routes = filter(None, [*routing.routes.values(), routing.default])
            return any(self.can_see(model) for route in routes for model in route.models)
        if not view.is_servable(name):
            return True
        config, info = view.config.models[view.owner_of(name)], view.info(name)
        if isinstance(config, GeneratorConfig) and not config.images.max_per_request:
            return False
        return not info or info.takes_images is not False

    async def _ask_router(self, request: GenerateRequest, routing: Routing, dry_run: bool) -> RouteDecision:
        """Classify a request's prompts. Only `when_unavailable: default` lets them pass unclassified."""
        name = request.target.model
        if routing.default is None:
            raise InvalidRequest(f"Router '{name}' only classifies: it has no routes.", "model")
        turns, histories = zip(*map(turn_and_history, request.prompts), strict=True)
        info = self._view.info(name)
        history = "" if info and not info.uses_history else histories[0]  # for more cache hits
        may_skip = self._view.config.routers[name].when_unavailable == "default"
        try:
            if not (may_skip and self._view.is_down(name)):
                query = ClassifyRequest(Target(name), list(turns), True, history, request.router_features)
                # The request's own record is for the model that answers, and has all of this as one phase.
                _, decisions = await self._classify(query, RequestRecord(), dry_run)
                return common_decision(decisions)
        except RoundhouseError as error:
            if not (may_skip and is_outage(error)):
                raise
        return RouteDecision(None, 0, False, routing.default, skipped=(name,))

    async def _classify(
        self, request: ClassifyRequest, record: RequestRecord, dry_run: bool
    ) -> tuple[Classification, list[RouteDecision]]:
        """Classify and decide, and log the decisions if the router does. A single text's result is cached."""
        context, view, name = current_request(), self._view, request.target.model
        asked = await self.to_classifier(request)
        fingerprint = view.fingerprint(asked.target.model)
        # A live request must not wait for an offline request's result, as that may get no slot for long.
        scope = self._teams.cache_scope(context.caller), context.is_offline
        classification = await self._classifications.get(
            key=hashlib.sha256(repr((fingerprint, scope, asked)).encode()).digest(),
            compute=lambda: self._call(asked, record),
            should_cache=lambda result: result.fingerprint == fingerprint and len(request.texts) == 1,
        )
        view.owner_of(name)  # raises ModelNotFound if it was removed meanwhile
        routing, router = view.routing(name) or Routing(), view.config.routers.get(name)
        if router and router.classifier and (unknown := routing.routes.keys() - set(classification.labels)):
            raise LoadError(
                f"'{name}' has a route for '{min(unknown)}', which is no label of '{router.classifier}'."
            )
        decisions = decide(routing, classification)
        if router and router.decision_log and not dry_run:
            for index, (text, decision) in enumerate(zip(request.texts, decisions, strict=True)):
                self._records.add_capture(
                    capture := capture_decision(request, text, decision, router.decision_log)
                )
                decisions[index] = replace(decision, id=capture.id)
        return classification, decisions
