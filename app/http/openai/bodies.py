"""OpenAI's chat and text completion requests, and their translation into a GenerateRequest."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from app.errors import InvalidRequest
from app.http.generation.fields import TEXT_ONLY, Messages, Stop, Stops, TokenCount, Tools
from app.http.generation.parameters import OPENAI_BOOKKEEPING, GenerationBody
from app.http.generation.thinking import Effort, TemplateVariables, Thinking
from app.http.generation.tools import Mode, choose, distinct
from app.http.inputs import Part, Some, TokenIds
from app.http.openai.constraints import Constrained
from app.http.openai.messages import AssistantMessage, Message
from app.http.openai.tools import ToolParam, ToolSelection
from app.messages import Chat, GenerateRequest, Prompt, Text

MAX_CHOICES = 128

Alternatives = Annotated[int, Field(ge=0, le=20)]
Batch = Field(max_length=MAX_CHOICES)


class StreamOptions(Part):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False


class ChoicesBody(GenerationBody, Constrained):
    """What the two routes share."""

    harmless = OPENAI_BOOKKEEPING | {"metadata", "prediction"}

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Stops = Field(default=[])
    stream_options: StreamOptions = StreamOptions()

    def _request(
        self, prompt: Prompt | tuple[Prompt, ...], fingerprint: str | None, **options: Any
    ) -> GenerateRequest:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        constraint = self.constraint()
        return super()._request(prompt, fingerprint, n=self.n, stop=stop, constraint=constraint, **options)


class Templated(Part):
    """Everything but the messages that goes into a chat's prompt. `/tokenize` takes the same."""

    tools: Tools[ToolParam] = Field(default=[])
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateVariables = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, messages: list[Message]) -> Chat:
        if self.continue_final_message:
            self._check_continuation(messages[-1])
        return Chat(
            [message.turn().message() for message in messages],
            Thinking.of(self.reasoning_effort).switch(self.chat_template_kwargs),
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            tools=distinct(tool.function.tool() for tool in self.tools),
            continue_final_message=self.continue_final_message,
        )

    def _check_continuation(self, final: Message) -> None:
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise InvalidRequest(f"'{param}' and 'add_generation_prompt' cannot both be true.", param)
        if not isinstance(final, AssistantMessage) or final.tool_calls:
            raise InvalidRequest("Only an assistant's message without tool calls can be continued.", param)


class ChatBody(ChoicesBody, Templated):
    unsupported: ClassVar = {
        "echo": [False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "verbosity": ["medium"],
        "web_search_options": [],
    }
    advice: ClassVar = {
        "functions": "use 'tools'",
        "function_call": "use 'tool_choice'",
        "modalities": TEXT_ONLY,
        "audio": TEXT_ONLY,
    }

    messages: Messages[Message]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    tool_choice: Mode | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def request(self, fingerprint: str | None) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        chat = self.chat(self.messages)
        budget = self.thinking_token_budget
        return self._request(
            chat,
            fingerprint,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            tool_choice=choose(self.tool_choice, self.parallel_tool_calls, chat.tools),
            thinking_budget=Thinking.of(self.reasoning_effort).budget if budget is None else budget,
        )


class CompletionBody(ChoicesBody):
    unsupported: ClassVar = {"best_of": [1], "suffix": [""]}

    prompt: str | TokenIds | Annotated[Some[str], Batch] | Annotated[Some[TokenIds], Batch]
    max_tokens: NonNegativeInt = 16  # OpenAI's default on this route
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | Literal[False] = False

    def request(self, fingerprint: str | None) -> GenerateRequest:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("'max_tokens' can be 0 only with 'echo'.", "max_tokens")
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            message = (
                f"{len(prompts)} prompts with {self.n} choices each are over the limit of {MAX_CHOICES}."
            )
            raise InvalidRequest(message, "n")
        return self._request(
            prompts if len(prompts) > 1 else prompts[0],
            fingerprint,
            max_tokens=self.max_tokens,
            echo=self.echo,
            logprobs=None if self.logprobs is False else self.logprobs,
        )

    def _prompts(self) -> tuple[Prompt, ...]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        batch: Any = [self.prompt] if single else self.prompt
        return tuple(Text(one, self.add_special_tokens) if isinstance(one, str) else one for one in batch)
