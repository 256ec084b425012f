"""What one answer may hold: the request's wishes, joined with the model's format and the prompt's end."""

from dataclasses import dataclass, field
from typing import Any

from app.messages import Chat, Constraint, GenerateRequest, Prompt, Tool
from app.text.formats import HERMES, Calls, Format, Thought


@dataclass(frozen=True)
class Turn:
    constraint: Constraint | None = None
    thought: Thought | None = None  # None: it cannot begin with one
    opened: bool = False  # by the prompt
    thinks: bool = False  # whether a thought is expected
    budget: int | None = None
    tools: tuple[Tool, ...] = ()  # those that may be called
    calls: Calls = HERMES
    must_call: bool = False
    parallel: bool = True
    regions: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, request: GenerateRequest, prompt: Prompt, form: Format, prompt_end: str) -> "Turn":
        if not isinstance(prompt, Chat):
            return cls(request.constraint)
        choice, switch = request.tool_choice, prompt.template_kwargs.get("enable_thinking")
        tools = [tool for tool in prompt.tools if not choice.names or tool.name in choice.names]
        must_call = choice.mode == "required"
        opened = prompt_end.rstrip().endswith(form.thought.opening)
        closed = prompt_end.rstrip().endswith(form.thought.closing) or prompt.continue_final_message
        thinks = switch is not False and (opened or (not closed and (form.thinks or switch is True)))
        # Any model may think unasked. Under a grammar, though, that would be a way round it.
        may_think = opened or thinks or not (request.constraint or must_call or prompt.continue_final_message)
        return cls(
            constraint=request.constraint,
            thought=form.thought if may_think else None,
            opened=opened,
            thinks=thinks,
            budget=0 if switch is False else request.thinking_budget,
            tools=() if choice.mode == "none" else tuple(tools),
            calls=form.calls,
            must_call=must_call,
            parallel=choice.parallel,
            regions=form.regions,
        )
