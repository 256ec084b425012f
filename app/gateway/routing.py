"""From a router's probabilities to the model that should answer, and to the request that it gets."""

from dataclasses import dataclass, replace

from app.config import RouteConfig, RouteParams, Routing, SamplingConfig
from app.errors import InvalidRequest
from app.messages import Chat, Classification, GenerateRequest, Prompt, Text

DEFAULT_CONFIDENCE = 0.5
_HISTORY_CHARACTERS = 16_000  # more than any bucket holds


@dataclass(frozen=True)
class Decision:
    label: str | None  # None: the router could not be asked
    confidence: float
    confident: bool
    route: RouteConfig | None  # None if the router only classifies
    passed_over: tuple[str, ...] = ()  # the routers and models that were overloaded or down


def decide(routing: Routing, classification: Classification, calibrated: float | None) -> list[Decision]:
    """A decision for each classified text. The empty label is "none of these"."""
    least = next(
        value for value in (routing.min_confidence, calibrated, DEFAULT_CONFIDENCE) if value is not None
    )
    decisions = []
    for probs in classification.probs:
        label, confidence = classification.labels[probs.argmax()], float(probs.max())
        confident = confidence >= least and (label != "" or label in routing.routes)
        route = routing.routes.get(label, routing.default) if confident else routing.default
        decisions.append(Decision(label, confidence, confident, route))
    return decisions


def unanimous(decisions: list[Decision]) -> Decision:
    """The first prompt's decision, if all prompts go the same way: a reply names one model."""
    if any(decision.route != decisions[0].route for decision in decisions):
        models = ", ".join(sorted({decision.route.model for decision in decisions if decision.route}))
        raise InvalidRequest(
            f"The prompts would go to different models ({models}). Send them one by one.", "prompt"
        )
    return decisions[0]


def turn_and_history(prompt: Prompt) -> tuple[str, str]:
    """What a router judges: a chat's last user turn, or else its last message, and the talk before it."""
    match prompt:
        case Text(text):
            return text, ""
        case Chat(messages):
            last = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=-1)
            earlier = [turn["content"] for turn in messages[:last] if turn["role"] in ("user", "assistant")]
            return messages[last]["content"], joined_history(earlier)
        case _:
            raise InvalidRequest("A router needs text; token ids belong to one model's tokenizer.", "prompt")


def joined_history(turns: list[str]) -> str:
    return "\n".join(filter(None, turns))[-_HISTORY_CHARACTERS:]


def with_params(request: GenerateRequest, params: RouteParams) -> GenerateRequest:
    """A route's parameters fill in what the request leaves unsaid."""
    sampling = {
        key: params.given[key] for key in params.given.keys() & SamplingConfig.model_fields & request.unset
    }
    prompt = request.prompt
    if isinstance(prompt, Chat):
        switch = {} if params.enable_thinking is None else {"enable_thinking": params.enable_thinking}
        prompt = replace(
            prompt, template_kwargs=params.chat_template_kwargs | switch | prompt.template_kwargs
        )
    return replace(
        request,
        prompt=prompt,
        sampling=replace(request.sampling, **sampling),
        unset=request.unset - sampling.keys(),
        max_tokens=params.max_tokens if request.max_tokens is None else request.max_tokens,
        thinking_budget=params.thinking_token_budget
        if request.thinking_budget is None
        else request.thinking_budget,
    )
