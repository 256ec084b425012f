"""The requests to a generator, and the events of a generation."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from app.messages.base import Target, UnaryRequest
from app.messages.images import IMAGE_MARKER, ImageInput


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON Schema; None: it takes no arguments
    strict: bool | None = None  # whether to refuse a schema that cannot be enforced in full


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt of messages, as chat templates take them. Each has a `role` and a string `content`.

    An assistant's may have `reasoning_content`, and `tool_calls` in OpenAI's shape but with `arguments`
    as a dict. The result of a call has the role `tool` and a `tool_call_id`.
    """

    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # `enable_thinking` is one
    add_generation_prompt: bool = True
    tools: tuple[Tool, ...] = ()
    continue_final_message: bool = False  # the answer goes on from the last message, which is the assistant's
    reasoning_effort: str | None = None  # for the templates and the remote servers that take one
    images: dict[str, ImageInput] = field(default_factory=dict)  # by the markers that stand in the contents

    def shown_images(self) -> list[ImageInput]:
        """Return the image at each marker of the messages, in order."""
        if not self.images:
            return []
        markers = (marker for message in self.messages for marker in IMAGE_MARKER.findall(message["content"]))
        return [self.images[marker] for marker in markers if marker in self.images]


@dataclass(frozen=True)
class TextPrompt:
    """A prompt of plain text, to which no chat template is applied."""

    text: str
    add_special_tokens: bool = True
    suffix: str = ""  # the text that follows the answer, for a model that can fill in the middle


Prompt = ChatPrompt | TextPrompt | list[int]


@dataclass(frozen=True)
class SamplingParams:
    """The parameters with which each token is sampled."""

    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call tools, and which ones."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # the only tools that may be called; empty: any
    parallel: bool = True


@dataclass(frozen=True)
class Constraint:
    """A structured output: the form that the answer, after any reasoning, must have."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON Schema, a pattern, a list of texts, or GBNF or Lark
    param: str  # the field that asked for it, for errors
    strict: bool = True  # whether to refuse a schema that cannot be enforced in full


@dataclass
class Progress:
    """The tokens received so far of one choice, from which another replica can resume it.

    That replica rebuilds the state of the grammar, the parsers and the stop strings from the tokens.
    """

    tokens: list[int] = field(default_factory=list)
    finished: bool = False

    def add(self, delta: "Delta") -> None:
        self.tokens += delta.token_ids
        self.finished = delta.finish_reason is not None


@dataclass(frozen=True)
class Attempt:
    """The gateway's state of a generation, as of one call to a replica."""

    number: int = 0  # how many calls have failed before this one
    progress: dict[int, Progress] = field(default_factory=dict)  # by choice, when it is resumed
    is_overloaded: bool = False  # whether requests were queueing for its model when it was sent


@dataclass(frozen=True)
class GenerateRequest:
    """A request for `n` choices of each prompt, numbered prompt by prompt and all from the same weights."""

    target: Target
    prompt: Prompt | tuple[Prompt, ...]
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = None  # None: up to the server's cap or the end of the context
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    stream: bool = True  # if False, the text after the first delta may come in one piece
    unset: frozenset[str] = frozenset()  # the fields of `sampling` that are left to the model's defaults
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give beside each token's; None: no logprobs
    echo: bool = False  # each choice starts with its prompt; `max_tokens` may then be 0
    tool_choice: ToolChoice = ToolChoice()
    constraint: Constraint | None = None
    thinking_budget: int | None = None  # in tokens
    cache_salt: str | None = None  # only requests with the same salt share the prefix cache
    drops_old_turns: bool = False  # whether a chat that is too long is shortened rather than refused
    router_features: tuple[float, ...] = ()
    steering: dict[str, float] | None = None  # the scale of each direction, by name; None: the defaults
    store: bool = False  # whether the chat and its answer are kept, with `metadata`
    metadata: dict[str, Any] = field(default_factory=dict)
    # These are vLLM's parameters of the same names.
    priority: int = 0  # lower is sooner
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty: all
    truncate_prompt_tokens: int | None = None  # -1: as many as fit
    truncation_side: Literal["left", "right"] = "left"  # the side that is cut off
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    attempt: Attempt = field(default_factory=Attempt)  # set by the gateway; all the rest is the client's

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return self.prompt if isinstance(self.prompt, tuple) else (self.prompt,)

    @property
    def asks_for_steering(self) -> bool:
        """Whether it gives any direction a scale other than 0."""
        return any((self.steering or {}).values())


EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}  # in reasoning tokens

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Started:
    """A generation's first event, sent when it has left the queue and joined the batch."""

    fingerprint: str
    prompt_tokens: int  # of all its prompts, each counted once
    cached_tokens: int
    sampling: SamplingParams | None = None  # with the model's defaults filled in, where they are known
    ignored: tuple[str, ...] = ()  # the schema keywords that are not enforced
    steering: str = ""  # the reply's `X-Steering` header: the directions, their hashes and their scales
    truncated: int = 0  # how many of its prompts were cut
    deployment: str | None = None  # the ingress fills this in
    # The phases that it has entered in the replica, each with how many seconds ago.
    timeline: tuple[tuple[str, float], ...] = field(default=(("prefill", 0),), compare=False)


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a tool call. A call's first piece has its name, and is sent before any of the next call."""

    index: int
    arguments: str  # JSON, once all pieces are joined
    name: str | None = None
    id: str | None = None  # of a call that is captured. A protocol gives the others theirs


@dataclass(frozen=True)
class Logprob:
    """A token and its log probability."""

    token: bytes  # not always whole characters
    logprob: float | None  # None for the first token of an echoed prompt
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in its place, likeliest first
    token_id: int = 0
    rank: int = 0  # 1 for the likeliest token; only a local model's prompt logprobs have this


@dataclass(frozen=True)
class PackedLogprobs(Sequence[Logprob]):
    """A prompt's logprobs, each already pickled, so that sending them does not block an event loop."""

    entries: tuple[bytes, ...]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        found = self.entries[index]
        return PackedLogprobs(found) if isinstance(index, slice) else pickle.loads(found)


@dataclass(frozen=True)
class TokenCounts:
    """A whole request's token counts. `cached` is a part of `prompt`, and `reasoning` of `generated`."""

    prompt: int
    cached: int
    generated: int
    reasoning: int


@dataclass(frozen=True)
class Delta:
    """New tokens of one choice, and the output that they add: `reasoning`, then `text`, then `calls`.

    A choice's last delta has a `finish_reason`. An echoed prompt comes as `text` and `logprobs`, with no ids.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    choice: int = 0
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    logprobs: Sequence[Logprob] = ()
    stop_string: str | None = None  # the one that ended the choice
    stop_token: int | None = None  # the one of `stop_token_ids` that ended the choice
    prompt_token_ids: tuple[int, ...] = ()  # this and the next are on a choice's first delta, if asked for
    prompt_logprobs: Sequence[Logprob] = ()
    reasoning_tokens: int = 0  # how many of `token_ids` are reasoning
    cached_tokens: int = 0  # of a later prompt, which `Started` could not count
    totals: TokenCounts | None = None  # on the last delta of a remote model, whose tokens we do not see


@dataclass(frozen=True)
class TokenizeRequest(UnaryRequest[list[int]]):
    """A request for the token ids of a prompt."""

    kind = "generator"
    prompt: Prompt
    cache_salt: str | None = None  # only requests with the same salt share processed images


@dataclass(frozen=True)
class DetokenizeRequest(UnaryRequest[str]):
    """A request for the text of some token ids."""

    kind = "generator"
    tokens: list[int]


@dataclass(frozen=True)
class TokenizerInfoRequest(UnaryRequest[dict[str, Any]]):
    """A request for a model's chat template and named tokens, such as `eos_token`."""

    kind = "generator"


@dataclass(frozen=True)
class LoadAdapterRequest(UnaryRequest[str]):
    """A request to load the target's adapter, to see if it can be served. It returns the fingerprint."""

    kind, other_kinds = "generator", ("embedder", "reranker", "router")
    labels: tuple[str, ...] = ()  # that a classifier must have
