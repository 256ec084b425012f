"""OpenAI's chat and text completion requests, and their translation into a GenerateRequest."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError, ValidationInfo, WrapValidator

from app.errors import InvalidRequest
from app.messages import ChatPrompt, GenerateRequest, Prompt, TextPrompt
from app.protocol.chat import BaseChatRequest, ChatPromptFields
from app.protocol.dialects import CHAT_DEMANDS, GENERATION_DEMANDS
from app.protocol.fields import JsonObject, MessageList, ToolList
from app.protocol.generation import MAX_TOKENS_NAMES, BaseGenerationRequest
from app.protocol.ignored import ignore
from app.protocol.objects import NonEmptyList, RequestObject, T, TokenIds, as_batch, named
from app.protocol.openai.messages import ChatAssistantMessage, ChatMessage, to_messages
from app.protocol.openai.tools import ChatNamedFunction, ChatToolChoice, ChatTools
from app.protocol.tools import FunctionDefinition, resolve_tool_choice, unique_tools

_MAX_METADATA_CHARACTERS = 2**16
MAX_CHOICES = 2048
MAX_TOP_LOGPROBS = 256

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Batch = Annotated[NonEmptyList[T], Field(max_length=MAX_CHOICES)]


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return metadata whose values are all text, as OpenAI's clients and the listing's filter expect."""
    if len(str(metadata)) > _MAX_METADATA_CHARACTERS:
        raise ValueError(f"It is over the limit of {_MAX_METADATA_CHARACTERS:,} characters")
    return {key: each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()}


def _drop_unfit_metadata(metadata: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
    """Refuse no chat for its metadata, which cannot change the answer."""
    try:
        return validate(metadata)
    except ValidationError:
        if info.data.get("store"):
            ignore("metadata", f"it is no object of at most {_MAX_METADATA_CHARACTERS:,} characters")
        return {}


Metadata = Annotated[JsonObject, AfterValidator(_check_metadata)]


class StreamOptions(RequestObject):
    """Options for a streamed response."""

    no_op_keys = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class BaseCompletionRequest(BaseGenerationRequest):
    """The fields that chat completions and text completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), named("n", "n_cmpl")] = 1
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: Annotated[bool, named("return_token_ids", "return_tokens")] = False
    return_tokens_as_token_ids: bool = False

    def _build_request(
        self, prompt: Prompt | tuple[Prompt, ...], fingerprint: str | None, **options: Any
    ) -> GenerateRequest:
        options |= {
            "prompt_logprobs": self.prompt_logprobs,
            "return_token_ids": self.return_token_ids,
            "return_tokens_as_token_ids": self.return_tokens_as_token_ids,
        }
        return super()._build_request(prompt, fingerprint, n=self.n, **options)


class ChatTemplateFields(ChatPromptFields):
    """The fields, other than the messages, that go into a chat's prompt. `/tokenize` takes them too."""

    tools: ChatTools = Field(default=[])
    functions: ToolList[FunctionDefinition] = Field(default=[])  # the older form of `tools`
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_chat(self, messages: list[ChatMessage]) -> ChatPrompt:
        """Return the chat prompt for these messages."""
        if self.continue_final_message:
            self._check_continuation(messages[-1])
        functions = [*(tool.function for tool in self.tools), *self.functions]
        return self._build_chat(
            self._system_messages() + to_messages(messages),
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            tools=unique_tools(each.to_tool() for each in functions),
            continue_final_message=self.continue_final_message,
        )

    def _check_continuation(self, final: ChatMessage) -> None:
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise InvalidRequest(f"'{param}' and 'add_generation_prompt' cannot both be true.", param)
        if not isinstance(final, ChatAssistantMessage) or final.tool_calls:
            raise InvalidRequest("Only an assistant's message without tool calls can be continued.", param)


class ChatCompletionRequest(BaseCompletionRequest, BaseChatRequest, ChatTemplateFields):
    """A request for the next message of a chat."""

    messages: MessageList[ChatMessage]
    tool_choice: ChatToolChoice = "auto"
    function_call: Literal["auto", "none"] | ChatNamedFunction | None = None  # the older `tool_choice`
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    store: Annotated[bool, Field(description="Keeps the chat and its answer for this key.")] = False
    metadata: Annotated[Metadata, WrapValidator(_drop_unfit_metadata)] = Field(default={})

    @property
    def uses_functions(self) -> bool:
        """Whether the client speaks the older protocol, in which a message has one `function_call`."""
        return bool(self.functions) and not self.tools

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        chat, parallel = self.to_chat(self.messages), self.parallel_tool_calls and not self.uses_functions
        choice = resolve_tool_choice(self.function_call or self.tool_choice, parallel, chat.tools)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._build_chat_request(
            chat, fingerprint, choice, logprobs=logprobs, store=self.store, metadata=self.metadata
        )


class CompletionRequest(BaseCompletionRequest):
    """A request to continue one or more prompts, each a text or a list of token ids."""

    unsupported_keys = GENERATION_DEMANDS | CHAT_DEMANDS

    prompt: str | TokenIds | Batch[str] | Batch[TokenIds]
    max_tokens: Annotated[NonNegativeInt | Literal[-1], named(*MAX_TOKENS_NAMES)] = 16  # OpenAI's default
    suffix: str = ""
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumLogprobs | Literal[False] = False

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("'max_tokens' can be 0 only with 'echo'.", "max_tokens")
        batch = as_batch(self.prompt)
        if self.suffix and (self.echo or self.truncate_prompt_tokens or not isinstance(batch[0], str)):
            message = "'suffix' needs a prompt of text, without 'echo' or 'truncate_prompt_tokens'."
            raise InvalidRequest(message, "suffix")
        prompts = tuple(
            TextPrompt(one, self.add_special_tokens, self.suffix) if isinstance(one, str) else one
            for one in batch
        )
        if len(prompts) * self.n > MAX_CHOICES:
            message = (
                f"{len(prompts)} prompts with {self.n} choices each are over the limit of {MAX_CHOICES}."
            )
            raise InvalidRequest(message, "n")
        return self._build_request(
            prompts if len(prompts) > 1 else prompts[0],
            fingerprint,
            echo=self.echo,
            logprobs=None if self.logprobs is False else self.logprobs,
        )
