"""The request fields that turn a model's reasoning on or off, and limit its length."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from app.protocol.fields import JsonObject, ShortString, TokenBudget
from app.protocol.objects import RequestObject

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ReasoningBudget = TokenBudget | Literal[-1]  # -1 is the same as none


class ThinkingConfig(RequestObject):
    """Anthropic's settings: whether the model reasons, for how many tokens, and whether that is returned."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenBudget | None = None
    display: ShortString = "summarized"  # any value but `omitted` shows it


class ReasoningConfig(RequestObject):
    """The Responses API's settings for reasoning, and those that gateways add to them."""

    no_op_keys = frozenset({"summary", "generate_summary"})  # the full reasoning is always returned
    hint_keys: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: ReasoningEffort | None = None
    enabled: bool | None = Field(default=None, exclude=True)
    max_tokens: TokenBudget | None = Field(default=None, exclude=True)
    exclude: bool = Field(default=False, exclude=True)


def _check_enable_thinking(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Require a boolean or null, because a template would treat the string "false" as true."""
    if kwargs.get("enable_thinking") is None:
        return {name: value for name, value in kwargs.items() if name != "enable_thinking"}
    if not isinstance(kwargs["enable_thinking"], bool):
        raise ValueError("'enable_thinking' must be true or false")
    return kwargs


TemplateKwargs = Annotated[JsonObject, AfterValidator(_check_enable_thinking)]
