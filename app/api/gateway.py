"""The one path from a request to a model, whatever protocol it came in: find, route, admit, call."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from app.api.admission import Gate
from app.api.backends import Backend, ModelState
from app.api.routing import Decision, decide, routed_text, unanimous
from app.config import BackendConfig, Config, EmbedderConfig, GeneratorConfig, RouterConfig
from app.errors import InvalidRequest, ModelNotFound
from app.messages import (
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

Kind = TypeVar("Kind", bound=BackendConfig)


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router
    decision: Decision | None  # what sent the request there
    started: Started
    deltas: AsyncIterator[Delta]


class Gateway:
    def __init__(
        self, config: Config, backends: Mapping[str, Backend], states: Mapping[str, ModelState]
    ) -> None:
        self.config = config
        self.owners = config.owners
        self.gates = {name: Gate(name, model, states[name]) for name, model in config.models.items()}
        self._backends = backends

    def update(self, states: Mapping[str, ModelState]) -> None:
        for name in self.gates.keys() & states.keys():  # they differ during a redeploy
            self.gates[name].update(states[name])

    def owner(self, model: str) -> str:
        """The deployment that serves `model`."""
        if model not in self.owners:
            names = ", ".join(self.owners)
            raise ModelNotFound(f"There is no model {model[:200]!r}. The models are: {names}.", "model")
        return self.owners[model]

    def fingerprint(self, model: str) -> str | None:
        """What `model` is known to have loaded. A reply that has its own, from the replica, uses that."""
        info = self.gates[self.owner(model)].state.info
        return info.adapters.get(model, info.fingerprint) if info else None

    @property
    def first_embedder(self) -> str | None:
        return next((name for name, m in self.config.models.items() if isinstance(m, EmbedderConfig)), None)

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Generation]:
        """Entering waits for the first token, so that errors up to then can be an HTTP status."""
        target, decision = await self.route(request.target, request.prompts)
        request = replace(request, target=target)
        gate, backend, _ = self._find(target.model, GeneratorConfig)
        async with gate.admit() as on_start, aclosing(backend.generate(request)) as events:
            started = cast(Started, await anext(events))
            on_start()
            deltas = cast(AsyncIterator[Delta], events)
            yield Generation(request, decision, started, _prepend(await anext(deltas), deltas))

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        gate, backend, _ = self._find(target.model, GeneratorConfig)
        async with gate.admit() as on_start:
            return await backend.tokenize(target, prompt, on_start)

    async def detokenize(self, target: Target, tokens: list[int]) -> str:
        gate, backend, _ = self._find(target.model, GeneratorConfig)
        async with gate.admit() as on_start:
            return await backend.detokenize(target, tokens, on_start)

    async def embed(self, request: EmbedRequest) -> Embeddings:
        gate, backend, _ = self._find(request.target.model, EmbedderConfig)
        async with gate.admit() as on_start:
            return await backend.embed(request, on_start)

    async def classify(self, request: ClassifyRequest) -> tuple[Classification, list[Decision]]:
        gate, backend, router = self._find(request.target.model, RouterConfig)
        async with gate.admit() as on_start:
            classification = await backend.classify(request, on_start)
        return classification, decide(router, classification)

    async def route(self, target: Target, prompts: Sequence[Prompt]) -> tuple[Target, Decision | None]:
        """Follow routers from `target` to a model that is none. The config has no cycles."""
        model, decision = target.model, None
        while isinstance(router := self.config.models.get(model), RouterConfig):
            if router.default is None:
                raise InvalidRequest(f"Router '{model}' only classifies: it has no routes.", "model")
            request = ClassifyRequest(Target(model), list(map(routed_text, prompts)), truncate=True)
            _, decisions = await self.classify(request)
            decision = unanimous(decisions)
            model = decision.route or router.default
        return replace(target, model=model), decision

    def _find(self, model: str, kind: type[Kind]) -> tuple[Gate, Backend, Kind]:
        owner = self.owner(model)
        config = self.config.models[owner]
        if not isinstance(config, kind):
            needed = kind.model_fields["kind"].default
            message = f"Model '{model}' is of kind '{config.kind}'; this route needs kind '{needed}'."
            raise InvalidRequest(message, "model")
        return self.gates[owner], self._backends[owner], config


async def _prepend(first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
    yield first
    async for delta in rest:
        yield delta
