"""OpenAI's chat and text completion requests, and their translation into a GenerateRequest."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, field_validator
from pydantic_core import to_json

from app.api.inputs import Body, Items, Part, Some
from app.errors import InvalidRequest
from app.messages import Chat, GenerateRequest, Prompt, Sampling, Target, Text

TokenIds = Some[NonNegativeInt]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class TextPart(Part):
    harmless = frozenset({"cache_control"})
    unsupported: ClassVar = {"image_url": [], "input_audio": [], "file": []}

    type: Literal["text"]
    text: str


class Message(Part):
    harmless = frozenset({"annotations", "parsed"})
    unsupported: ClassVar = {"tool_calls": [[]], "tool_call_id": [], "function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[Items[TextPart], Field(max_length=256)]
    name: Annotated[str, Field(max_length=256)] | None = None

    def flattened(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


def _small(variables: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(variables)) > 2**20:
        raise ValueError("It is over the limit of 1 MiB")
    return variables


Messages = Annotated[Some[Message], Field(max_length=4096)]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(_small)]


class StreamOptions(Part):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False


class GenerationBody(Body):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    )
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "logprobs": [False],
        "logit_bias": [{}],
        "echo": [False],
        "response_format": [{"type": "text"}],
    }

    model: str
    max_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31, description="0 or -1: no limit")] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=64)] = Field(default=[])
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("top_k")
    @classmethod
    def _one_way_to_say_no_limit(cls, top_k: int) -> int:
        return max(top_k, 0)

    def _request(self, prompt: Prompt, max_tokens: int | None, fingerprint: str | None) -> GenerateRequest:
        return GenerateRequest(
            target=Target(self.model, fingerprint),
            prompt=prompt,
            sampling=Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)}),
            max_tokens=max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            stream=self.stream,
        )


class ChatBody(GenerationBody):
    unsupported: ClassVar = GenerationBody.unsupported | {
        "top_logprobs": [0],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "reasoning_effort": [],
        "modalities": [["text"]],
        "router_features": [],
    }

    messages: Messages
    max_completion_tokens: PositiveInt | None = None
    chat_template_kwargs: TemplateVariables = Field(default={})

    def request(self, fingerprint: str | None) -> GenerateRequest:
        chat = Chat([message.flattened() for message in self.messages], self.chat_template_kwargs)
        return self._request(chat, self.max_completion_tokens or self.max_tokens, fingerprint)


class CompletionBody(GenerationBody):
    unsupported: ClassVar = GenerationBody.unsupported | {"best_of": [1], "suffix": [""]}

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    max_tokens: PositiveInt | None = 16  # OpenAI's default on this route
    add_special_tokens: bool = True

    def request(self, fingerprint: str | None) -> GenerateRequest:
        prompt: Any = self.prompt
        match prompt:
            case [str() | list() as only]:
                prompt = only
            case [] | [str() | list(), *_]:
                raise InvalidRequest("This server takes exactly one prompt in a request.", "prompt")
        if isinstance(prompt, str):
            prompt = Text(prompt, self.add_special_tokens)
        return self._request(prompt, self.max_tokens, fingerprint)
