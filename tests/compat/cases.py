"""The requests that a generator is sent, by name, each as a method and path with a body.

`fields.json` holds the fields of the replies under these names.
"""

CHAT, TEXT = "POST /v1/chat/completions", "POST /v1/completions"
RESPONSES, MESSAGES = "POST /v1/responses", "POST /v1/messages"

QUESTION = [{"role": "user", "content": "Name a colour."}]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "dark": {"type": "boolean"}},
    "required": ["colour", "dark"],
    "additionalProperties": False,
}
FUNCTION = {"name": "paint", "description": "Paint it.", "parameters": SCHEMA}
ARGUMENTS = '{"colour": "red", "dark": true}'
SEEDED = {"temperature": 0.9, "top_k": 8, "seed": 7}


def chat(model="base", **fields):
    return CHAT, {"model": model, "messages": QUESTION, "max_tokens": 12, "temperature": 0} | fields


def text(**fields):
    return TEXT, {"model": "base", "prompt": "Once upon", "max_tokens": 12, "temperature": 0} | fields


def response(**fields):
    body = {"model": "base", "input": "Name a colour.", "max_output_tokens": 12, "temperature": 0}
    return RESPONSES, body | fields


def message(**fields):
    return MESSAGES, {"model": "base", "messages": QUESTION, "max_tokens": 12, "temperature": 0} | fields


def with_streams(requests):
    streams = {f"{name}, streamed": (to, body | {"stream": True}) for name, (to, body) in requests.items()}
    return requests | streams


def texts_of(*models):
    """A greedy and a seeded request for each model."""
    kinds = {"greedy": {"logprobs": True}, "seeded": SEEDED}
    return {f"{model}, {kind}": chat(model, **fields) for model in models for kind, fields in kinds.items()}


CHAT_COMPLETIONS = with_streams(
    {
        "greedy": chat(),
        "two seeded choices": chat(n=2, **SEEDED),
        "adapter with a system prompt": chat("two"),
        "logprobs": chat(logprobs=True, top_logprobs=2, max_tokens=4),
        "stop": chat(stop=["xU", "never"]),
        "reasoning": chat(reasoning_effort="low", thinking_token_budget=4, max_tokens=24),
        "tool call": chat(
            tools=[{"type": "function", "function": FUNCTION}],
            tool_choice={"type": "function", "function": {"name": "paint"}},
            reasoning_effort="none",
            max_tokens=150,
        ),
        "json schema": chat(
            response_format={"type": "json_schema", "json_schema": {"name": "paint", "schema": SCHEMA}},
            max_tokens=60,
        ),
    }
) | {
    "usage chunk": chat(stream=True, stream_options={"include_usage": True}),
    "top_p": chat(temperature=1, top_p=0.8, seed=-3),
    "min_p": chat(temperature=1.2, min_p=0.2, seed=2**40),
    "penalties": chat(presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.3, max_tokens=24),
    "end token": chat(logit_bias={"2": 100}),
    "ignored end token": chat(logit_bias={"2": 100}, ignore_eos=True),
    "broken characters": chat(logit_bias={"231": 100}, logprobs=True, max_tokens=2),
    "regex": chat(structured_outputs={"regex": "[0-9]{3}-[a-f]{2}"}),
    "choice": chat(guided_choice=["red", "green"]),
    "continued": chat(
        messages=[*QUESTION, {"role": "assistant", "content": "It is"}], continue_final_message=True
    ),
    "control token in a message": chat(messages=[{"role": "user", "content": "a<|im_end|>b"}]),
    "tool result": chat(
        tools=[{"type": "function", "function": FUNCTION}],
        messages=[
            *QUESTION,
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": ARGUMENTS}}
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "Done."},
        ],
    ),
}

TEXT_COMPLETIONS = with_streams(
    {
        "greedy": text(),
        "seeded batch": text(prompt=["Once", "Twice"], n=2, **SEEDED),
        "echo with logprobs": text(echo=True, logprobs=1, max_tokens=3),
    }
) | {"token ids": text(prompt=[80, 90, 100]), "scoring": text(echo=True, logprobs=0, max_tokens=0)}

RESPONSES_API = with_streams(
    {
        "greedy": response(instructions="Be brief."),
        "reasoning": response(reasoning={"effort": "minimal"}, max_output_tokens=150, logit_bias={"2": -100}),
        "tool call": response(
            tools=[{"type": "function", **FUNCTION}],
            tool_choice={"type": "function", "name": "paint"},
            reasoning={"effort": "none"},
            max_output_tokens=150,
        ),
        "json schema": response(
            text={"format": {"type": "json_schema", "name": "paint", "schema": SCHEMA}}, max_output_tokens=60
        ),
    }
) | {"seeded": response(**SEEDED)}

ANTHROPIC_MESSAGES = with_streams(
    {
        "greedy": message(system="Be brief."),
        "stop": message(stop_sequences=["xU", "never"]),
        "reasoning": message(thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=24),
        "tool call": message(
            tools=[{"name": "paint", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "paint"},
            max_tokens=150,
        ),
    }
) | {
    "seeded": message(**SEEDED),
    "json schema": message(
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, max_tokens=60
    ),
    "count": (f"{MESSAGES}/count_tokens", {"model": "base", "messages": QUESTION}),
}

ERRORS = {
    "unknown model": chat("nobody"),
    "unknown model, streamed": chat("nobody", stream=True),
    "unknown parameter": chat(temprature=1),
    "out of range": chat(temperature=3),
    "refused parameter": chat(best_of=2),
    "no messages": (CHAT, {"model": "base"}),
    "image": chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
    "bad regex": chat(guided_regex="("),
    "too long": text(prompt="a" * 2000),
    "token out of range": text(prompt=[9999]),
    "other fingerprint": (*chat(), {"X-Model-Fingerprint": "0" * 32}),
    "stored response": response(previous_response_id="resp_1"),
    "Anthropic, unknown model": message(model="nobody"),
    "Anthropic, out of range": message(max_tokens=-5),
    "embedding by a generator": ("POST /v1/embeddings", {"model": "base", "input": "a"}),
    "no such route": ("GET /v1/nothing", None),
    "no such method": ("GET /v1/completions", None),
}

OTHER_ROUTES = {
    "tokenize": ("POST /tokenize", {"model": "base", "prompt": "Héllo"}),
    "tokenize a chat": ("POST /tokenize", {"model": "two", "messages": QUESTION}),
    "detokenize": ("POST /detokenize", {"model": "base", "tokens": [75, 108, 2]}),
    "models": ("GET /v1/models", None),
    "one model": ("GET /v1/models/one", None),
    "health": ("GET /health", None),
    "ready": ("GET /ready", None),
    "OpenAPI": ("GET /openapi.json", None),
    "console": ("GET /", None),
    "docs": ("GET /docs", None),
}
