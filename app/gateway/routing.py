"""Turns a router's probabilities into the models that should answer, and the request that they get."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from app.config import RouteConfig, RouteParams, Routing, SamplingConfig
from app.errors import InvalidRequest
from app.messages import ChatPrompt, Classification, GenerateRequest, Prompt, TextPrompt
from app.messages.images import without_images

DEFAULT_CONFIDENCE = 0.5
_MAX_HISTORY_CHARACTERS = 16_000  # more than a router's longest input holds


@dataclass(frozen=True)
class RouteDecision:
    """A router's label for one text, and the route that follows from it."""

    label: str | None  # None if the router could not be asked
    confidence: float
    confident: bool
    route: RouteConfig | None  # None if the router only classifies
    skipped: tuple[str, ...] = ()  # the routers and models that were overloaded or down
    id: str | None = None  # in the router's `decision_log`, if it has one
    threshold: float = 0  # the confidence that the label needed


@dataclass(frozen=True)
class Candidate:
    """A request addressed to one name that might answer it."""

    request: GenerateRequest
    decision: RouteDecision | None = None  # set if a router chose this name
    has_fallback: bool = False  # whether its route lists another model after it

    def expand(self, decision: RouteDecision) -> list["Candidate"]:
        """The candidates that replace a router: its chosen route's model, and then the fallbacks."""
        assert decision.route
        request, models = _with_route_params(self.request, decision.route.params), decision.route.models
        skipped = (self.decision.skipped if self.decision else ()) + decision.skipped
        return [
            Candidate(
                replace(request, target=replace(request.target, model=model)),
                replace(decision, skipped=(*skipped, *models[:index])),
                has_fallback=index < len(models) - 1,
            )
            for index, model in enumerate(models)
        ]


def decide(routing: Routing, classification: Classification) -> list[RouteDecision]:
    """Decide for each classified text. The empty label means "none of these"."""
    threshold = next(
        value
        for value in (routing.min_confidence, classification.min_confidence, DEFAULT_CONFIDENCE)
        if value is not None
    )
    decisions = []
    for probs in classification.probs:
        label, confidence = classification.labels[probs.argmax()], float(probs.max())
        confident = confidence >= threshold and (label != "" or label in routing.routes)
        route = routing.routes.get(label, routing.default) if confident else routing.default
        decisions.append(RouteDecision(label, confidence, confident, route, threshold=threshold))
    return decisions


def common_decision(decisions: list[RouteDecision]) -> RouteDecision:
    """The first prompt's decision. All prompts must take the same route, as a reply names one model."""
    if any(decision.route != decisions[0].route for decision in decisions):
        models = ", ".join(sorted({decision.route.model for decision in decisions if decision.route}))
        raise InvalidRequest(
            f"The prompts would go to different models ({models}). Send them one by one.", "prompt"
        )
    return decisions[0]


def for_images(decision: RouteDecision, routing: Routing, can_see: Callable[[str], bool]) -> RouteDecision:
    """Keep only the models of a decision's route that take images, or else those of the default route."""
    for route in filter(None, [decision.route, routing.default]):
        if models := list(filter(can_see, route.models)):
            return replace(
                decision, route=route.model_copy(update={"model": models[0], "fallbacks": models[1:]})
            )
    raise InvalidRequest(
        f"The request has an image, but no model of the route {decision.label!r} or of the default route "
        "takes images.",
        "messages",
    )


def turn_and_history(prompt: Prompt) -> tuple[str, str]:
    """What a router classifies: a chat's last user turn, or else its last message, and the earlier turns."""
    match prompt:
        case TextPrompt(text):
            return text, ""
        case ChatPrompt(messages):
            last = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
            earlier = [turn["content"] for turn in messages[:last] if turn["role"] in ("user", "assistant")]
            return without_images(messages[last]["content"]), joined_history(
                list(map(without_images, earlier))
            )
        case _:
            raise InvalidRequest("A router needs text; token ids belong to one model's tokenizer.", "prompt")


def joined_history(turns: list[str]) -> str:
    return "\n".join(filter(None, turns))[-_MAX_HISTORY_CHARACTERS:]


def _with_route_params(request: GenerateRequest, params: RouteParams) -> GenerateRequest:
    """Fill in the parameters that the request leaves unset from those of its route."""
    sampling = {
        key: params.given[key] for key in params.given.keys() & SamplingConfig.model_fields & request.unset
    }
    prompt = request.prompt
    if isinstance(prompt, ChatPrompt):
        thinking = {} if params.enable_thinking is None else {"enable_thinking": params.enable_thinking}
        prompt = replace(
            prompt, template_kwargs=params.chat_template_kwargs | thinking | prompt.template_kwargs
        )
    return replace(
        request,
        prompt=prompt,
        sampling=replace(request.sampling, **sampling),
        unset=request.unset - sampling.keys(),
        steering=params.steering | (request.steering or {}) or None,
        max_tokens=params.max_tokens if request.max_tokens is None else request.max_tokens,
        thinking_budget=params.thinking_token_budget
        if request.thinking_budget is None
        else request.thinking_budget,
    )
