"""From a router's probabilities to the model that should answer."""

from dataclasses import dataclass

from app.config import RouterConfig
from app.errors import InvalidRequest
from app.messages import Chat, Classification, Prompt, Text


@dataclass(frozen=True)
class Decision:
    label: str
    confidence: float
    confident: bool
    route: str | None  # None if the router only classifies


def decide(router: RouterConfig, classification: Classification) -> list[Decision]:
    """A decision for each classified text."""
    decisions = []
    for probs in classification.probs:
        label, confidence = classification.labels[probs.argmax()], float(probs.max())
        confident = confidence >= router.min_confidence
        route = router.routes.get(label, router.default) if confident else router.default
        decisions.append(Decision(label, confidence, confident, route))
    return decisions


def unanimous(decisions: list[Decision]) -> Decision:
    """The first prompt's decision, if all prompts go the same way: a reply names one model."""
    routes = sorted({str(decision.route) for decision in decisions})
    if len(routes) > 1:
        message = f"The prompts would go to different models ({', '.join(routes)}). Send them one by one."
        raise InvalidRequest(message, "prompt")
    return decisions[0]


def routed_text(prompt: Prompt) -> str:
    """The part of a prompt that a router judges: a chat's last user turn, or else its last message."""
    match prompt:
        case Text(text):
            return text
        case Chat(messages):
            turn = next((turn for turn in reversed(messages) if turn["role"] == "user"), messages[-1])
            return str(turn["content"])
        case _:
            raise InvalidRequest("A router needs text; token ids belong to one model's tokenizer.", "prompt")
