"""What a name stands for, the base alone or with one adapter, and how a request to it becomes jobs."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from app.config import GeneratorConfig, SamplingConfig
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.sequence import PrefixCacheKey, Sequence
from app.errors import ContextLengthExceeded, InvalidRequest
from app.kernels.interface import Lora
from app.messages import Chat, GenerateRequest, Prompt, Sampling, Text
from app.text.detokenizer import Detokenizer
from app.text.grammar import compile_grammars
from app.text.guide import Guide
from app.text.logprobs import Scorer
from app.text.output_processor import Event, Reply
from app.text.parser import Parser
from app.text.tokenizer import AS_BASE, Dialect, Tokenizer
from app.text.turn import Turn

_PROMPT_END = 16  # tokens, enough to hold a thought's opening or closing


@dataclass(frozen=True)
class Question:
    """One prompt of a request, checked and ready to be answered any number of times."""

    request: GenerateRequest
    prompt: Prompt
    tokens: list[int]
    max_tokens: int
    sampling: Sampling
    turn: Turn
    matchers: list[LLMatcher]
    echo: str | None


@dataclass(frozen=True)
class Model:
    fingerprint: str
    config: GeneratorConfig
    context_length: int
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    defaults: dict[str, Any]  # for sampling, from its generation config
    lora: Lora | None = None
    dialect: Dialect = AS_BASE

    def encode(self, prompt: Prompt) -> list[int]:
        self._refuse_hopeless(prompt)
        return self.tokenizer.encode(prompt, self.dialect)

    def decode(self, ids: list[int]) -> str:
        self._refuse_hopeless(ids)
        return self.tokenizer.decode(ids)

    def prepare(self, request: GenerateRequest) -> list[Question]:
        """All that is slow or may be refused, to be done on a thread before any choice starts."""
        self.tokenizer.check(list(request.sampling.logit_bias), "logit_bias")
        if request.logprobs is not None:
            self.tokenizer.vocabulary()
        questions: list[Question] = []
        for prompt in request.prompts:
            if isinstance(prompt, Chat) and request.tool_choice.mode == "none":
                prompt = replace(prompt, tools=())
            tokens = self.encode(prompt)
            max_tokens = self._max_tokens(request, prompt, len(tokens))
            form = self.tokenizer.format(self.dialect)
            turn = Turn.of(request, prompt, form, self.tokenizer.decode(tokens[-_PROMPT_END:]))
            matchers = questions[-1].matchers if questions and questions[-1].turn == turn else []
            if not matchers and (turn.constraint or turn.tools):
                matchers = compile_grammars(turn, self.tokenizer.vocabulary().compiled)
            echo = None
            if request.echo:
                echo = prompt.text if isinstance(prompt, Text) else self.tokenizer.decode(tokens)
            sampling = self._sampling(request, turn)
            questions.append(Question(request, prompt, tokens, max_tokens, sampling, turn, matchers, echo))
        return questions

    def job(
        self, question: Question, choice: int, interval: Callable[[], float], send: Callable[[Event], object]
    ) -> EngineRequest:
        request, turn, tokenizer = question.request, question.turn, self.tokenizer
        progress = request.progress.get(choice)
        matchers = [matcher.deep_copy() for matcher in question.matchers]
        closing = tokenizer.encode(Text("\n" + turn.thought.closing, False)) if turn.thought else []
        scorer = None if request.logprobs is None else Scorer(tokenizer.vocabulary().tokens, request.logprobs)
        reply = Reply(
            choice=choice,
            prompt=question.tokens,
            echo=None if progress else question.echo,
            max_tokens=question.max_tokens,
            end_tokens=frozenset() if request.ignore_eos and not matchers else self.end_tokens,
            detokenizer=Detokenizer(tokenizer.backend, _continues(question.prompt), tokenizer.markers),
            parser=Parser(turn, request.stop),
            guide=Guide(tokenizer.vocab_size, self.end_tokens, matchers, turn.budget, closing),
            scorer=scorer,
            interval=interval,
            send=send,
        )
        sampling, length = question.sampling, len(question.tokens)
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + choice % request.n)
        scored = length if reply.echo is not None and scorer else 0
        reply.replay(generated := progress.tokens if progress else [])
        limit = length + question.max_tokens
        cache_key = PrefixCacheKey(self.fingerprint, request.cache_salt)
        sequence = Sequence(question.tokens + generated, cache_key, limit, scored)
        sampler = Sampler(sampling, length)
        return EngineRequest(
            sequence,
            self.fingerprint,
            self.lora,
            sampler,
            reply,
            tokenizer.vocab_size,
            needs_logits=bool(scorer),
        )

    def _sampling(self, request: GenerateRequest, turn: Turn) -> Sampling:
        defaults = self.defaults | self.config.sampling.given
        if turn.thinks:
            defaults |= self.config.thinking_sampling.given
        return replace(request.sampling, **{key: defaults[key] for key in request.unset & defaults.keys()})

    def _refuse_hopeless(self, prompt: Prompt) -> None:
        """Tokenising megabytes takes long, and their length alone shows that they cannot fit."""
        match prompt:
            case Text(text):
                size = len(text)
            case Chat(messages):
                calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
                size = sum(len(m["content"]) + 1 for m in messages) + len(str(calls))
                # Templates drop earlier thoughts, so a long talk may have more of those than fit.
                size = max(size, sum(len(message.get("reasoning_content", "")) for message in messages) // 8)
            case _:
                size = len(prompt)
        if size > self.context_length * self.tokenizer.longest_token:
            unit = "tokens" if isinstance(prompt, list) else "characters"
            raise ContextLengthExceeded(
                f"The input has {size} {unit}, and the context holds {self.context_length} tokens.",
                _field(prompt),
            )

    def _max_tokens(self, request: GenerateRequest, prompt: Prompt, prompt_tokens: int) -> int:
        if prompt_tokens == 0:
            raise InvalidRequest("The prompt is empty.", _field(prompt))
        context = self.context_length
        asked = max(1, context - prompt_tokens) if request.max_tokens is None else request.max_tokens
        wanted = min(asked, self.config.max_tokens)
        if prompt_tokens + wanted > context:
            raise ContextLengthExceeded(
                f"The prompt has {prompt_tokens} tokens and the answer may take {wanted}, "
                f"but the context of '{request.target.model}' holds {context}.",
                _field(prompt),
            )
        return wanted


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """What the model's authors recommend. A value out of our range is no recommendation."""
    path = folder / "generation_config.json"
    given = json.loads(path.read_bytes()) if path.is_file() else {}
    defaults: dict[str, Any] = {}
    for key in given.keys() & SamplingConfig.model_fields:
        with suppress(ValueError):
            defaults |= SamplingConfig.model_validate({key: given[key]}).given
    return defaults


def _continues(prompt: Prompt) -> bool:
    return not isinstance(prompt, Chat) or prompt.continue_final_message


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
