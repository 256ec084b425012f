"""From our request to the body that asks the same of another server."""

import json
from dataclasses import asdict
from typing import Any

from app.config import RemoteConfig
from app.errors import InvalidRequest
from app.messages import EFFORT_BUDGETS, Chat, Constraint, GenerateRequest, Text

Body = dict[str, Any]


def translate(request: GenerateRequest, config: RemoteConfig) -> tuple[str, Body]:
    """The route and the body. Only what the client set is sent, so the other server's defaults hold."""
    body = {key: value for key, value in asdict(request.sampling).items() if key not in request.unset}
    body |= {"model": config.model, "stream": True, "stream_options": {"include_usage": True}}
    body |= _set(stop=request.stop, ignore_eos=request.ignore_eos, cache_salt=request.cache_salt)
    body |= _set(n=request.n > 1 and request.n) | _constraint(request.constraint)
    if isinstance(request.prompt, Chat):
        route, body = "chat/completions", body | _chat(request, request.prompt, config)
    else:
        prompts = [prompt.text if isinstance(prompt, Text) else prompt for prompt in request.prompts]
        route, body = "completions", body | _set(echo=request.echo)
        body |= {"prompt": prompts if len(prompts) > 1 else prompts[0], "logprobs": request.logprobs}
        body["max_tokens"] = request.max_tokens
        if any(isinstance(prompt, Text) and not prompt.add_special_tokens for prompt in request.prompts):
            body["add_special_tokens"] = False
    return route, {key: value for key, value in body.items() if value is not None}


def _chat(request: GenerateRequest, chat: Chat, config: RemoteConfig) -> Body:
    body: Body = {"messages": [_message(message, config) for message in chat.messages]}
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if chat.continue_final_message or not chat.add_generation_prompt:
        body |= {"continue_final_message": chat.continue_final_message, "add_generation_prompt": False}
    if chat.tools:
        choice = request.tool_choice
        tools = [tool for tool in chat.tools if not choice.names or tool.name in choice.names]
        body["tools"] = [{"type": "function", "function": _set(**asdict(tool))} for tool in tools]
        body |= {"tool_choice": choice.mode, "parallel_tool_calls": None if choice.parallel else False}
    if config.dialect == "vllm":
        body |= {"max_tokens": request.max_tokens, "thinking_token_budget": request.thinking_budget}
        return body | _set(chat_template_kwargs=chat.template_kwargs)
    if chat.template_kwargs.keys() - {"enable_thinking"}:
        raise InvalidRequest("This model's server takes no template variables.", "chat_template_kwargs")
    effort = _effort(request.thinking_budget) if chat.template_kwargs.get("enable_thinking") else None
    return body | {"max_completion_tokens": request.max_tokens, "reasoning_effort": effort}


def _effort(budget: int | None) -> str:
    if budget is None:
        return "medium"
    return next((effort for effort, most in EFFORT_BUDGETS.items() if budget <= most), "high")


def _message(message: dict[str, Any], config: RemoteConfig) -> Body:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    thought = config.dialect == "vllm" and message.get("reasoning_content")
    plain = {key: value for key, value in message.items() if key not in ("tool_calls", "reasoning_content")}
    return plain | _set(tool_calls=calls, reasoning_content=thought)


def _constraint(constraint: Constraint | None) -> Body:
    if constraint is None:
        return {}
    if constraint.kind != "json":
        return {"structured_outputs": {constraint.kind: constraint.value}}
    if constraint.value == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    schema = {"name": "answer", "schema": constraint.value, "strict": True}  # enforced, or else refused
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def _set(**fields: Any) -> Body:
    return {key: value for key, value in fields.items() if value}
