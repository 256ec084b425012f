"""The request fields that turn a model's reasoning on or off, and limit its length."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator

from app.messages import EFFORT_BUDGETS
from app.protocol.fields import JsonObject

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class ReasoningParams:
    """Whether the model reasons before it answers, and for how many tokens."""

    enabled: bool | None = None  # None: the chat template's default
    budget: int | None = None  # in tokens

    @classmethod
    def from_effort(cls, effort: ReasoningEffort | None) -> Self:
        return cls(None if effort is None else effort != "none", EFFORT_BUDGETS.get(effort or "none"))

    def apply_to(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Add `enable_thinking` to a chat template's kwargs, unless the client has set it there."""
        return kwargs if self.enabled is None else {"enable_thinking": self.enabled} | kwargs


def _check_enable_thinking(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Require a boolean or null, because a template would treat the string "false" as true."""
    if kwargs.get("enable_thinking") is None:
        return {name: value for name, value in kwargs.items() if name != "enable_thinking"}
    if not isinstance(kwargs["enable_thinking"], bool):
        raise ValueError("'enable_thinking' must be true or false")
    return kwargs


TemplateKwargs = Annotated[JsonObject, AfterValidator(_check_enable_thinking)]
