"""Translates `PredictOptions` into OpenAI's request objects, which validate it, and so into our messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pydantic_core

from app.errors import InvalidRequest
from app.grpc.backend_pb2 import Message, PredictOptions
from app.grpc.wire import unknown_fields
from app.messages import GenerateRequest, Prompt, TextPrompt
from app.messages.images import is_image_url
from app.protocol.fields import MAX_MESSAGES, MAX_PARTS, TEXT_ONLY
from app.protocol.ignored import ignore
from app.protocol.json_counter import MAX_VALUES, JsonCounter
from app.protocol.openai.request import ChatCompletionRequest, CompletionRequest
from app.protocol.tools import ToolChoiceMode
from app.protocol.validation import validate_body

_PIECE_LENGTH = 2**18
_MEDIA = ("Images", "Videos", "Audios")
# OpenAI's or vLLM's name for each field that is unset when it is 0.
_SAMPLING_FIELDS = {
    "top_k": "TopK",
    "top_p": "TopP",
    "min_p": "MinP",
    "repetition_penalty": "Penalty",
    "frequency_penalty": "FrequencyPenalty",
    "presence_penalty": "PresencePenalty",
}
_FIELD_NAMES = _SAMPLING_FIELDS | {
    "temperature": "Temperature",
    "max_tokens": "Tokens",
    "repeat_last_n": "Repeat",
    "stop": "StopPrompts",
    "logit_bias": "LogitBias",
    "logprobs": "TopLogprobs",
    "top_logprobs": "TopLogprobs",
    "guided_grammar": "Grammar",
    "prompt": "Prompt",
    "messages": "Messages",
    "tools": "Tools",
    "tool_choice": "ToolChoice",
}
# The fields for features that we lack, each with the values that leave the feature off.
_UNSUPPORTED = {"Mirostat": (0,), "TailFreeSamplingZ": (0, 1), "TypicalP": (0, 1), "NegativePrompt": ("",)}
_HINTS = {"RopeFreqBase": (0,), "RopeFreqScale": (0, 1)}  # settings of the model, which its files decide
# LocalAI repeats all of `Metadata` in `chat_template_kwargs`. These keys are no template variables.
_OWN_METADATA = ("model", "steering", "reasoning_effort")


def generate_request(
    options: PredictOptions, model: str, fingerprint: str | None, stream: bool
) -> GenerateRequest:
    """Return the generation that a call of `Predict` or `PredictStream` asks for."""
    _check_unsupported(options)
    reader = _JsonReader()
    fields: dict[str, Any] = _sampling_fields(options) | {"model": model, "stream": stream}
    fields["logit_bias"] = reader.read("LogitBias", options.LogitBias)
    fields["steering"] = reader.read("steering", options.Metadata.get("steering", ""))
    wants_logprobs = bool(options.Logprobs > 0 or options.TopLogprobs)
    if _is_chat(options):
        fields |= _chat_fields(options, reader)
        fields |= {"logprobs": wants_logprobs, "top_logprobs": options.TopLogprobs}
        request = validate_body(ChatCompletionRequest, fields).to_request(fingerprint)
    else:
        _check_prompt(options)
        fields |= {"prompt": options.Prompt, "logprobs": options.TopLogprobs if wants_logprobs else None}
        request = validate_body(CompletionRequest, fields).to_request(fingerprint)
    return replace(request, max_tokens=fields["max_tokens"])  # without a completion's default of 16


def prompt_of(options: PredictOptions, model: str) -> Prompt:
    """Return the prompt that `Predict` would run."""
    _check_media(options)
    if not _is_chat(options):
        return TextPrompt(options.Prompt)
    body = validate_body(ChatCompletionRequest, _chat_fields(options, _JsonReader()) | {"model": model})
    return body.to_chat(body.messages)


def embedding_inputs(options: PredictOptions) -> list[str] | list[list[int]]:
    """Return the one input of a call of `Embedding`, as a batch."""
    check_no_media(options)
    if not options.EmbeddingTokens:
        return [options.Embeddings or options.Prompt]
    if options.Embeddings:
        raise InvalidRequest("Give either 'Embeddings' or 'EmbeddingTokens'.")
    if len(options.EmbeddingTokens) > MAX_VALUES or min(tokens := list(options.EmbeddingTokens)) < 0:
        raise InvalidRequest(f"'EmbeddingTokens' takes up to {MAX_VALUES:,} ids, of which none is negative.")
    return [tokens]


def _check_media(options: PredictOptions) -> None:
    """Refuse any media but the images of a chat."""
    check_no_media(options, ("Videos", "Audios") if _is_chat(options) else _MEDIA)


def check_no_media(options: PredictOptions, names: tuple[str, ...] = _MEDIA) -> None:
    for name in names:
        if getattr(options, name):
            raise InvalidRequest(f"The call has '{name}', but {TEXT_ONLY}.")


@contextmanager
def proto_field_names() -> Iterator[None]:
    """Make the errors of a block name the field of `PredictOptions` that is at fault, and not OpenAI's."""
    try:
        yield
    except InvalidRequest as error:
        message = error.message
        for name in (key := (error.param or "").partition(".")[0], "tools"):
            if key in _FIELD_NAMES:
                message = message.replace(f"'{name}", f"'{_FIELD_NAMES[name]}", 1)
        raise type(error)(message, error.param) from None


class _JsonReader:
    """Parses the strings of one request that hold JSON, within the limits of one HTTP body."""

    def __init__(self) -> None:
        self._counter = JsonCounter()

    def read(self, name: str, text: str) -> Any:
        """Return the value in a field, or None if the field is empty."""
        if not text:
            return None
        for start in range(0, len(text), _PIECE_LENGTH):
            self._counter.add(text[start : start + _PIECE_LENGTH].encode())
            self._counter.check()
        try:
            return pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequest(f"'{name}' must hold JSON: {error}.") from None


def _is_chat(options: PredictOptions) -> bool:
    return bool(options.Messages) and (options.UseTokenizerTemplate or not options.Prompt)


def _check_unsupported(options: PredictOptions) -> None:
    _check_media(options)
    for name, off_values in _UNSUPPORTED.items():
        if getattr(options, name) not in off_values:
            raise InvalidRequest(f"This server does not support '{name}'; leave it at its default.")
    for name, off_values in _HINTS.items():
        if getattr(options, name) not in off_values:
            ignore(name)
    for name in unknown_fields(options):
        ignore(name, "it is an unknown field")


def _check_prompt(options: PredictOptions) -> None:
    """Require a `Prompt`, and pass over what only a chat template could use."""
    if not options.Prompt:
        raise InvalidRequest("Give either 'Prompt' or 'Messages'.")
    given = [name for name in ("Messages", "Tools", "ToolChoice") if getattr(options, name)]
    keys = ("enable_thinking", "reasoning_effort", "chat_template_kwargs")
    for name in (*given, *filter(options.Metadata.get, keys)):
        ignore(name, "'Prompt' is continued without a chat template")


def _sampling_fields(options: PredictOptions) -> dict[str, Any]:
    """Return the fields that chats and plain prompts share. None leaves one unset."""
    fields = {key: _as_written(getattr(options, name)) or None for key, name in _SAMPLING_FIELDS.items()}
    return fields | {
        "temperature": _as_written(options.Temperature),
        "max_tokens": options.Tokens if options.Tokens > 0 else None,  # llama.cpp's -1 is no limit
        "seed": None if options.Seed in (0, -1) else options.Seed,  # and its -1 is a random seed
        "repeat_last_n": options.Repeat or None,
        "stop": list(options.StopPrompts),
        "ignore_eos": options.IgnoreEOS,
        "guided_grammar": options.Grammar or None,
    }


def _as_written(number: float) -> float:
    """Undo the rounding to 32 bits, so that 0.7 samples as it does over HTTP, and 0.01 is not below 0.01."""
    return number if isinstance(number, int) else float(str(np.float32(number)))


def _chat_fields(options: PredictOptions, reader: _JsonReader) -> dict[str, Any]:
    if len(options.Messages) > MAX_MESSAGES:
        raise InvalidRequest(f"'Messages' has over {MAX_MESSAGES:,} entries.")
    choice = options.ToolChoice
    messages = [_message(message, index, reader) for index, message in enumerate(options.Messages)]
    if options.Images:
        _add_images(messages, options.Images)
    return {
        "messages": messages,
        "tools": reader.read("Tools", options.Tools),
        "tool_choice": choice if choice in get_args(ToolChoiceMode) else reader.read("ToolChoice", choice),
        "reasoning_effort": options.Metadata.get("reasoning_effort") or None,
        "chat_template_kwargs": _template_kwargs(options, reader),
    }


def _add_images(messages: list[dict[str, Any]], images: Sequence[str]) -> None:
    """Put images, each in base64 or a URL, before the text of the user's last message."""
    message = next((each for each in reversed(messages) if each.get("role") == "user"), None)
    if message is None or len(images) > MAX_PARTS:
        raise InvalidRequest(f"'Images' takes up to {MAX_PARTS} images, for a message of the user.")
    urls = (image if is_image_url(image) else f"data:{_media_type(image)};base64,{image}" for image in images)
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    message["content"] = [*parts, {"type": "text", "text": message.get("content", "")}]


def _media_type(encoded: str) -> str:
    """Return the type of an image in base64, which a remote model's server may want to be told."""
    starts = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}
    return f"image/{starts.get(encoded[:4], 'png')}"


def _message(message: Message, index: int, reader: _JsonReader) -> dict[str, Any]:
    fields = {field.name: value for field, value in message.ListFields()}
    fields["tool_calls"] = calls = reader.read(f"Messages.{index}.tool_calls", message.tool_calls)
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and call.get("type") == "":  # Go sends an unset type as empty
            del call["type"]
    return fields


def _template_kwargs(options: PredictOptions, reader: _JsonReader) -> Any:
    kwargs = reader.read("chat_template_kwargs", options.Metadata.get("chat_template_kwargs", "")) or {}
    if not isinstance(kwargs, dict):
        return kwargs  # for pydantic to refuse
    if text := options.Metadata.get("enable_thinking"):
        if text.lower() not in ("true", "false"):
            raise InvalidRequest(f"'enable_thinking' must be true or false, not {text[:100]!r}.")
        kwargs["enable_thinking"] = text.lower() == "true"
    repeated = [key for key in _OWN_METADATA if key in options.Metadata]
    return {key: value for key, value in kwargs.items() if key not in repeated}
