"""OpenAI's chat and text completion requests, and their translation into a GenerateRequest."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from app.errors import InvalidRequest
from app.http.generation.fields import TEXT_ONLY, MessageList, StopString, StopStrings, TokenBudget, ToolList
from app.http.generation.reasoning import ReasoningEffort, ReasoningParams, TemplateKwargs
from app.http.generation.request import OPENAI_IGNORED_KEYS, BaseGenerationRequest
from app.http.generation.tools import ToolChoiceMode, resolve_tool_choice, unique_tools
from app.http.inputs import NonEmptyList, RequestObject, T, TokenIds, as_batch
from app.http.openai.messages import ChatAssistantMessage, ChatMessage
from app.http.openai.structured_outputs import StructuredOutputFields
from app.http.openai.tools import ChatTool, ChatToolChoice
from app.messages import ChatPrompt, GenerateRequest, Prompt, TextPrompt

MAX_CHOICES = 128

NumLogprobs = Annotated[int, Field(ge=0, le=20)]
Batch = Annotated[NonEmptyList[T], Field(max_length=MAX_CHOICES)]


class StreamOptions(RequestObject):
    """Options for a streamed response."""

    ignored_keys = frozenset({"include_obfuscation"})

    include_usage: bool = False


class BaseCompletionRequest(BaseGenerationRequest, StructuredOutputFields):
    """The fields that chat completions and text completions share."""

    ignored_keys = OPENAI_IGNORED_KEYS | {"metadata", "prediction"}

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: StopString | StopStrings = Field(default=[])
    stream_options: StreamOptions = StreamOptions()

    def _build_request(
        self, prompt: Prompt | tuple[Prompt, ...], fingerprint: str | None, **options: Any
    ) -> GenerateRequest:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        options |= {"n": self.n, "stop": stop, "constraint": self.constraint()}
        return super()._build_request(prompt, fingerprint, **options)


class ChatTemplateFields(RequestObject):
    """The fields, other than the messages, that go into a chat's prompt. `/tokenize` takes them too."""

    tools: ToolList[ChatTool] = Field(default=[])
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: TemplateKwargs = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_chat(self, messages: list[ChatMessage]) -> ChatPrompt:
        """Return the chat prompt for these messages."""
        if self.continue_final_message:
            self._check_continuation(messages[-1])
        return ChatPrompt(
            [message.to_message().to_dict() for message in messages],
            ReasoningParams.from_effort(self.reasoning_effort).apply_to(self.chat_template_kwargs),
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            tools=unique_tools(tool.function.to_tool() for tool in self.tools),
            continue_final_message=self.continue_final_message,
        )

    def _check_continuation(self, final: ChatMessage) -> None:
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise InvalidRequest(f"'{param}' and 'add_generation_prompt' cannot both be true.", param)
        if not isinstance(final, ChatAssistantMessage) or final.tool_calls:
            raise InvalidRequest("Only an assistant's message without tool calls can be continued.", param)


class ChatCompletionRequest(BaseCompletionRequest, ChatTemplateFields):
    """A request for the next message of a chat."""

    unsupported_keys: ClassVar = {
        "echo": [False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "verbosity": ["medium"],
        "web_search_options": [],
    }
    hints: ClassVar = {
        "functions": "use 'tools'",
        "function_call": "use 'tool_choice'",
        "modalities": TEXT_ONLY,
        "audio": TEXT_ONLY,
    }

    messages: MessageList[ChatMessage]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    tool_choice: ToolChoiceMode | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: TokenBudget | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        chat = self.to_chat(self.messages)
        if (budget := self.thinking_token_budget) is None:
            budget = ReasoningParams.from_effort(self.reasoning_effort).budget
        return self._build_request(
            chat,
            fingerprint,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            tool_choice=resolve_tool_choice(self.tool_choice, self.parallel_tool_calls, chat.tools),
            thinking_budget=budget,
        )


class CompletionRequest(BaseCompletionRequest):
    """A request to continue one or more prompts, each a text or a list of token ids."""

    unsupported_keys: ClassVar = {"best_of": [1], "suffix": [""]}

    prompt: str | TokenIds | Batch[str] | Batch[TokenIds]
    max_tokens: NonNegativeInt = 16  # OpenAI's default on this route
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumLogprobs | Literal[False] = False

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("'max_tokens' can be 0 only with 'echo'.", "max_tokens")
        batch = as_batch(self.prompt)
        prompts = tuple(
            TextPrompt(one, self.add_special_tokens) if isinstance(one, str) else one for one in batch
        )
        if len(prompts) * self.n > MAX_CHOICES:
            message = (
                f"{len(prompts)} prompts with {self.n} choices each are over the limit of {MAX_CHOICES}."
            )
            raise InvalidRequest(message, "n")
        return self._build_request(
            prompts if len(prompts) > 1 else prompts[0],
            fingerprint,
            max_tokens=self.max_tokens,
            echo=self.echo,
            logprobs=None if self.logprobs is False else self.logprobs,
        )
