"""Translates a generate request into the body of an OpenAI request."""

import hashlib
from dataclasses import asdict
from typing import Any

from app.config import RemoteConfig
from app.errors import InvalidRequest
from app.messages import EFFORT_BUDGETS, ChatPrompt, Constraint, GenerateRequest, TextPrompt
from app.messages.openai_form import non_empty, openai_message, openai_tools

Body = dict[str, Any]
_VLLM_PARAMETERS = (
    "allowed_token_ids",
    "bad_words",
    "ignore_eos",
    "include_stop_str_in_output",
    "min_tokens",
    "priority",
    "skip_special_tokens",
    "stop_token_ids",
    "truncate_prompt_tokens",
    "truncation_side",
)


def translate(request: GenerateRequest, config: RemoteConfig) -> tuple[str, Body]:
    """Return the route and the body. It sends only what the client set, so the server's defaults apply."""
    for name in ("prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids"):
        if getattr(request, name) is not getattr(GenerateRequest, name):
            raise InvalidRequest(f"A remote model cannot return '{name}'. Ask its server directly.", name)
    body = {key: value for key, value in asdict(request.sampling).items() if key not in request.unset}
    body |= {"model": config.model, "stream": True, "stream_options": {"include_usage": True}}
    body |= non_empty(stop=request.stop, n=request.n > 1 and request.n) | _constraint_fields(
        request.constraint
    )
    body |= {
        name: value
        for name in _VLLM_PARAMETERS
        if (value := getattr(request, name)) != getattr(GenerateRequest, name)
    }
    if isinstance(request.prompt, ChatPrompt):
        route, body = "chat/completions", body | _chat_fields(request, request.prompt, config)
    else:
        prompts = [prompt.text if isinstance(prompt, TextPrompt) else prompt for prompt in request.prompts]
        route, body = "completions", body | non_empty(echo=request.echo)
        body |= {"prompt": prompts if len(prompts) > 1 else prompts[0], "logprobs": request.logprobs}
        body["max_tokens"] = request.max_tokens
        if isinstance(first := request.prompts[0], TextPrompt):  # a request's prompts share their options
            body |= non_empty(suffix=first.suffix)
            body["add_special_tokens"] = None if first.add_special_tokens else False
    if config.dialect == "vllm":
        # A client's salt may be a secret or a user's name. Its hash separates caches just as well.
        salt = request.cache_salt and hashlib.sha256(f"cache_salt:{request.cache_salt}".encode()).hexdigest()
        body |= non_empty(steering=request.steering, cache_salt=salt)
    else:
        body |= {"priority": None, "truncation_side": None}  # by themselves, they change no answer
        _check_openai_takes(request, body)
    return route, {key: value for key, value in body.items() if value is not None}


def _check_openai_takes(request: GenerateRequest, body: Body) -> None:
    """Refuse what OpenAI's protocol lacks, because a provider might answer without it."""
    others = (*_VLLM_PARAMETERS, "add_special_tokens", "continue_final_message")
    names = [name for name in others if body.get(name) is not None]
    if request.constraint and "structured_outputs" in body:
        names.append(request.constraint.param)
    if request.asks_for_steering:
        names.append("steering")
    if names:
        raise InvalidRequest(f"This model's server takes no '{names[0]}'. Ask a local model.", names[0])


def _chat_fields(request: GenerateRequest, chat: ChatPrompt, config: RemoteConfig) -> Body:
    body: Body = {"messages": [_message(message, chat, config) for message in chat.messages]}
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if chat.continue_final_message or not chat.add_generation_prompt:
        body |= {"continue_final_message": chat.continue_final_message, "add_generation_prompt": False}
    if chat.tools:
        choice = request.tool_choice
        tools = [tool for tool in chat.tools if not choice.names or tool.name in choice.names]
        body["tools"] = openai_tools(tools)
        body |= {"tool_choice": choice.mode, "parallel_tool_calls": None if choice.parallel else False}
    if config.dialect == "vllm":
        body |= {"max_tokens": request.max_tokens, "thinking_token_budget": request.thinking_budget}
        return body | non_empty(
            chat_template_kwargs=chat.template_kwargs, reasoning_effort=chat.reasoning_effort
        )
    if chat.template_kwargs.keys() - {"enable_thinking"}:
        raise InvalidRequest("This model's server takes no template variables.", "chat_template_kwargs")
    effort = chat.reasoning_effort
    if effort is None and chat.template_kwargs.get("enable_thinking"):
        effort = _reasoning_effort(request.thinking_budget)
    return body | {"max_completion_tokens": request.max_tokens, "reasoning_effort": effort}


def _reasoning_effort(budget: int | None) -> str:
    """Return the lowest reasoning effort whose token budget covers `budget`."""
    if budget is None:
        return "medium"
    return next((effort for effort, limit in EFFORT_BUDGETS.items() if budget <= limit), "high")


def _message(message: dict[str, Any], chat: ChatPrompt, config: RemoteConfig) -> Body:
    written = openai_message(message, chat.images)
    reasoning = written.pop("reasoning_content", None)
    # Newer versions of vLLM read only `reasoning`, and other servers only `reasoning_content`.
    return written | (
        non_empty(reasoning_content=reasoning, reasoning=reasoning) if config.dialect == "vllm" else {}
    )


def _constraint_fields(constraint: Constraint | None) -> Body:
    if constraint is None:
        return {}
    if constraint.kind != "json":
        return {"structured_outputs": {constraint.kind: constraint.value}}
    if constraint.value == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    schema = {"name": "answer", "schema": constraint.value, "strict": constraint.strict}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}
