"""Whether the model thinks before it answers, and for how long."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator

from app.http.generation.fields import JsonObject
from app.messages import EFFORT_BUDGETS

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Thinking:
    enabled: bool | None = None  # None: as the model's template has it
    budget: int | None = None  # in tokens

    @classmethod
    def of(cls, effort: Effort | None) -> Self:
        return cls(None if effort is None else effort != "none", EFFORT_BUDGETS.get(effort or "none"))

    def switch(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A template's `variables` with the switch set, unless the client has set it there."""
        return variables if self.enabled is None else {"enable_thinking": self.enabled} | variables


def _check_switch(variables: dict[str, Any]) -> dict[str, Any]:
    """A template would take the string "false" for true."""
    if variables.get("enable_thinking") is None:
        return {name: value for name, value in variables.items() if name != "enable_thinking"}
    if not isinstance(variables["enable_thinking"], bool):
        raise ValueError("'enable_thinking' must be true or false")
    return variables


TemplateVariables = Annotated[JsonObject, AfterValidator(_check_switch)]
