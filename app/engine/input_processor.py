"""Validates and tokenizes the prompts of a request, and builds the engine core's request for each choice."""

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
from app.kernels.interface import LoRAHandle
from app.messages import ChatPrompt, GenerateRequest, Prompt, SamplingParams, TextPrompt
from app.text.detokenizer import IncrementalDetokenizer
from app.text.grammar import compile_grammars
from app.text.output_format import OutputSpec
from app.text.output_parser import OutputParser
from app.text.output_processor import LogprobsCalculator, OutputEvent, OutputProcessor
from app.text.token_masker import TokenMasker
from app.text.tokenizer import NO_OVERRIDES, ChatTemplateConfig, Tokenizer

_PROMPT_END_TOKENS = 16  # enough to hold a reasoning tag


@dataclass(frozen=True)
class ServedModel:
    """What a request's model name refers to: the base model, alone or with one LoRA adapter.

    An adapter may have its own tokenizer, chat template, EOS tokens and sampling defaults.
    """

    fingerprint: str
    config: GeneratorConfig
    context_length: int
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # from `generation_config.json`
    lora: LoRAHandle | None = None
    chat_template_config: ChatTemplateConfig = NO_OVERRIDES

    def encode(self, prompt: Prompt) -> list[int]:
        self._check_size(prompt)
        return self.tokenizer.encode(prompt, self.chat_template_config)

    def decode(self, ids: list[int]) -> str:
        self._check_size(ids)
        return self.tokenizer.decode(ids)

    def _check_size(self, prompt: Prompt) -> None:
        """Refuse an input whose length alone shows that it cannot fit, since tokenizing megabytes is slow."""
        match prompt:
            case TextPrompt(text):
                size = len(text)
            case ChatPrompt(messages):
                calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
                size = sum(len(m["content"]) + 1 for m in messages) + len(str(calls))
                # Templates drop earlier reasoning, so a valid chat may have more of it than would fit.
                size = max(size, sum(len(message.get("reasoning_content", "")) for message in messages) // 8)
            case _:
                size = len(prompt)
        if size > self.context_length * self.tokenizer.max_chars_per_token:
            unit = "tokens" if isinstance(prompt, list) else "characters"
            message = f"The input has {size} {unit}, and the context holds {self.context_length} tokens."
            raise ContextLengthExceeded(message, _param_name(prompt))


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt of a request, validated and tokenized. The request's `n` choices for it share this."""

    token_ids: list[int]
    max_tokens: int
    sampling_params: SamplingParams  # with the model's defaults filled in
    output_spec: OutputSpec
    matchers: list[LLMatcher]  # the compiled grammars, which each choice copies
    echo_text: str | None


def process_inputs(model: ServedModel, request: GenerateRequest) -> list[TokenizedPrompt]:
    """Tokenize each prompt, check that it fits the context, and compile its grammars.

    This is all that is slow or can refuse the request. It runs on a thread, before any choice starts.
    """
    tokenizer = model.tokenizer
    tokenizer.check_token_ids(list(request.sampling.logit_bias), "logit_bias")
    if request.logprobs is not None:
        tokenizer.byte_vocabulary()  # refuses the request if there is none
    prompts: list[TokenizedPrompt] = []
    for prompt in request.prompts:
        if isinstance(prompt, ChatPrompt) and request.tool_choice.mode == "none":
            prompt = replace(prompt, tools=())
        token_ids = model.encode(prompt)
        max_tokens = _resolve_max_tokens(model, request, prompt, len(token_ids))
        output_format = tokenizer.output_format(model.chat_template_config)
        prompt_end = tokenizer.decode(token_ids[-_PROMPT_END_TOKENS:])
        spec = OutputSpec.for_prompt(request, prompt, output_format, prompt_end)
        matchers = prompts[-1].matchers if prompts and prompts[-1].output_spec == spec else []
        if not matchers and (spec.constraint or spec.tools):
            matchers = compile_grammars(spec, tokenizer.byte_vocabulary().ll_tokenizer)
        echo_text = None
        if request.echo:
            echo_text = prompt.text if isinstance(prompt, TextPrompt) else tokenizer.decode(token_ids)
        params = _resolve_sampling_params(model, request, spec)
        prompts.append(TokenizedPrompt(token_ids, max_tokens, params, spec, matchers, echo_text))
    return prompts


def make_engine_request(
    model: ServedModel,
    request: GenerateRequest,
    prompt: TokenizedPrompt,
    choice: int,
    stream_interval: Callable[[], float],
    send: Callable[[OutputEvent], object],
) -> EngineRequest:
    """Build one choice's sequence, sampler and output processor, which passes its events to `send`.

    After a failover, the choice resumes from the tokens in `request.progress`.
    """
    tokenizer, spec, progress = model.tokenizer, prompt.output_spec, request.progress.get(choice)
    matchers = [matcher.deep_copy() for matcher in prompt.matchers]
    end_tag = (
        tokenizer.encode(TextPrompt("\n" + spec.reasoning_tags.end, False)) if spec.reasoning_tags else []
    )
    logprobs = None
    if request.logprobs is not None:
        logprobs = LogprobsCalculator(tokenizer.byte_vocabulary().tokens, request.logprobs)
    processor = OutputProcessor(
        choice=choice,
        prompt_token_ids=prompt.token_ids,
        echo_text=None if progress else prompt.echo_text,
        max_tokens=prompt.max_tokens,
        eos_tokens=frozenset() if request.ignore_eos and not matchers else model.eos_tokens,
        detokenizer=IncrementalDetokenizer(tokenizer.backend, spec.continues_prompt, tokenizer.marker_tokens),
        parser=OutputParser(spec, request.stop),
        masker=TokenMasker(tokenizer.vocab_size, model.eos_tokens, matchers, spec.reasoning_budget, end_tag),
        logprobs=logprobs,
        stream_interval=stream_interval,
        send=send,
    )
    output_ids = progress.tokens if progress else []
    processor.replay(output_ids)

    params, prompt_length = prompt.sampling_params, len(prompt.token_ids)
    if params.seed is not None:
        params = replace(params, seed=params.seed + choice % request.n)
    num_scored = prompt_length if processor.echo_text is not None and logprobs else 0
    max_length = prompt_length + prompt.max_tokens
    cache_key = PrefixCacheKey(model.fingerprint, request.cache_salt)
    sequence = Sequence(prompt.token_ids + output_ids, cache_key, max_length, num_scored)
    sampler, vocab_size = Sampler(params, prompt_length), tokenizer.vocab_size
    return EngineRequest(
        sequence, model.fingerprint, model.lora, sampler, processor, vocab_size, bool(logprobs)
    )


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return the sampling parameters in a folder's `generation_config.json`, except any out of range."""
    path = folder / "generation_config.json"
    given = json.loads(path.read_bytes()) if path.is_file() else {}
    defaults: dict[str, Any] = {}
    for key in given.keys() & SamplingConfig.model_fields:
        with suppress(ValueError):
            defaults |= SamplingConfig.model_validate({key: given[key]}).given
    return defaults


def _resolve_sampling_params(
    model: ServedModel, request: GenerateRequest, spec: OutputSpec
) -> SamplingParams:
    """Fill the parameters that the request left unset from the server's config, or else from the model's."""
    defaults = model.sampling_defaults | model.config.sampling.given
    if spec.expects_reasoning:
        defaults |= model.config.thinking_sampling.given
    return replace(request.sampling, **{key: defaults[key] for key in request.unset & defaults.keys()})


def _resolve_max_tokens(model: ServedModel, request: GenerateRequest, prompt: Prompt, length: int) -> int:
    """Return the output's token limit, or refuse a prompt whose `length` leaves too little room for it."""
    if length == 0:
        raise InvalidRequest("The prompt is empty.", _param_name(prompt))
    requested = max(1, model.context_length - length) if request.max_tokens is None else request.max_tokens
    max_tokens = min(requested, model.config.max_tokens)
    if length + max_tokens > model.context_length:
        raise ContextLengthExceeded(
            f"The prompt has {length} tokens and the answer may take {max_tokens}, "
            f"but the context of '{request.target.model}' holds {model.context_length}.",
            _param_name(prompt),
        )
    return max_tokens


def _param_name(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"
