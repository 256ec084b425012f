"""Validates and tokenizes the prompts of a request, and builds the engine core's request for each choice."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from app.engine.prompt_images import PromptImages
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.sequence import ImageSpan, PrefixCacheKey, Sequence
from app.engine.served_model import EncodedPrompt, ServedModel
from app.engine.steering import RequestSteering, resolve_steering
from app.errors import ContextLengthExceeded, InvalidRequest
from app.messages import ChatPrompt, GenerateRequest, Prompt, SamplingParams, TextPrompt
from app.messages.prompts import prompt_param
from app.text.detokenizer import IncrementalDetokenizer
from app.text.grammar import CompiledGrammars, compile_grammars
from app.text.output_format import OutputSpec
from app.text.output_parser import OutputParser
from app.text.output_processor import (
    LogitsProcessor,
    LogprobsCalculator,
    OutputEvent,
    OutputProcessor,
    PromptOutputs,
    PromptScorer,
    StopConditions,
)
from app.text.token_masker import TokenBans, TokenMasker
from app.text.turns import cut_points, keep_ends, resume_at

_PROMPT_END_TOKENS = 16  # enough to hold a reasoning tag
_SUPPRESSING_BIAS = -1e6  # it is finite, so that a grammar can still force such a token
STREAM_INTERVAL_S = 0.005  # the shortest time between a stream's deltas
OVERLOADED_INTERVAL_S = 0.08  # fewer chunks leave more of the CPU to the model
NON_STREAMING_INTERVAL_S = 2.0  # these deltas only let the request resume if the replica is lost
MAX_PROMPT_LOGPROBS = 2**21  # in a response, with the alternatives and over all choices
MAX_OUTPUT_LOGPROBS = 2**24  # likewise, if every choice reaches its `max_tokens`


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt of a request, validated and tokenized. The request's `n` choices for it share this."""

    token_ids: list[int]
    max_tokens: int
    eos_tokens: frozenset[int]
    sampling_params: SamplingParams  # with the model's defaults filled in
    grammars: CompiledGrammars  # each choice copies the matchers
    bans: TokenBans | None  # and this
    echo_text: str | None
    steering: RequestSteering
    truncated: bool
    images: PromptImages | None


def process_inputs(model: ServedModel, request: GenerateRequest) -> list[TokenizedPrompt]:
    """Tokenize each prompt, check that it fits the context, and compile its grammars.

    This is all that is slow or can refuse the request. It runs on a thread, before any choice starts.
    """
    vocabulary, steering = model.vocabulary, resolve_steering(model, request)
    vocabulary.check_token_ids(list(request.sampling.logit_bias), "logit_bias")
    if request.logprobs is not None or request.prompt_logprobs is not None:
        model.byte_vocabulary()  # refuses the request if there is none
    eos_tokens = _eos_tokens(model, request)
    bans = _token_bans(model, request, eos_tokens)
    prompts: list[TokenizedPrompt] = []
    last_spec = None
    for prompt in request.prompts:
        if isinstance(prompt, ChatPrompt) and request.tool_choice.mode == "none":
            prompt = replace(prompt, tools=())
        (token_ids, images), truncated = _tokenize(model, request, prompt)
        max_tokens = _resolve_max_tokens(model, request, prompt, len(token_ids))
        prompt_end = vocabulary.decode(token_ids[-_PROMPT_END_TOKENS:])
        spec = OutputSpec.for_prompt(request, prompt, model.profile.output_format, prompt_end)
        if spec != last_spec:
            grammars, last_spec = CompiledGrammars(spec, []), spec
            if spec.constraint or spec.tools:
                grammars = compile_grammars(spec, model.byte_vocabulary().ll_tokenizer)
        echo_text = None
        if request.echo:
            echo_text = (
                prompt.text
                if isinstance(prompt, TextPrompt) and not truncated
                else vocabulary.decode(token_ids)
            )
        params = _resolve_sampling_params(model, request, spec)
        prompts.append(
            TokenizedPrompt(
                token_ids,
                max_tokens,
                eos_tokens,
                params,
                grammars,
                bans,
                echo_text,
                steering,
                truncated,
                images,
            )
        )
    _check_logprob_counts(request, prompts)
    return prompts


def make_engine_request(
    model: ServedModel,
    request: GenerateRequest,
    prompt: TokenizedPrompt,
    choice: int,
    about_prompt: PromptOutputs,
    send: Callable[[OutputEvent], object],
) -> EngineRequest:
    """Build one choice's sequence, sampler and output processor, which passes its events to `send`.

    After a failover, the choice resumes from the tokens in `request.attempt.progress`.
    """
    vocabulary, spec, progress = model.vocabulary, prompt.grammars.spec, request.attempt.progress.get(choice)
    special, stop_strings = vocabulary.special_tokens, request.stop or model.defaults.stop_strings
    shown_tokens = model.tokenizer.marker_tokens if request.skip_special_tokens else special.keys()
    hidden = (
        {token: text for token, text in special.items() if token not in shown_tokens} if stop_strings else {}
    )
    ignores_eos = request.ignore_eos and not prompt.grammars.matchers
    stops = StopConditions(
        prompt.max_tokens,
        request.min_tokens,
        eos_tokens=frozenset() if ignores_eos else prompt.eos_tokens,
        stop_tokens=frozenset(request.stop_token_ids),
        shows_stop_token=request.include_stop_str_in_output,
        special_in_stops={
            token: text for token, text in hidden.items() if any(text in s for s in stop_strings)
        },
    )
    unshown = () if request.include_stop_str_in_output else stops.special_in_stops.values()
    params, prompt_length = prompt.sampling_params, len(prompt.token_ids)
    if params.seed is not None:
        params = replace(params, seed=params.seed + choice % request.n)
    sampler = Sampler(params, prompt_length)
    processor = OutputProcessor(
        choice=choice,
        prompt=about_prompt,
        stops=stops,
        detokenizer=IncrementalDetokenizer(vocabulary.backend, spec.continues_prompt, shown_tokens),
        parser=OutputParser(spec, stop_strings, request.include_stop_str_in_output, unshown),
        masker=_token_masker(model, prompt),
        logprobs=_calculator(model, request.logprobs),
        stream_interval=_stream_interval(request),
        send=send,
        process_logits=_logits_processor(model, sampler, prompt.token_ids),
    )
    output_ids = progress.tokens if progress else []
    processor.replay(output_ids)

    sequence = Sequence(
        prompt.token_ids + output_ids,
        PrefixCacheKey(model.fingerprint, request.cache_salt, prompt.steering.extra_keys),
        max_length=prompt_length + prompt.max_tokens,
        lora=model.lora,
        steering=prompt.steering.scales,
        num_scored_tokens=prompt_length if processor.prompt.scorers else 0,
        priority=request.priority,
        images=_image_spans(prompt.images) if prompt.images else (),
    )
    needs_logits = request.logprobs is not None
    return EngineRequest(sequence, sampler, processor, vocabulary.size, needs_logits, prompt.images)


def _logits_processor(model: ServedModel, sampler: Sampler, prompt: list[int]) -> LogitsProcessor | None:
    if model.config.logprobs_mode == "raw_logprobs":
        return None
    return lambda logits, output, mask, token: sampler.processed_logits(logits, prompt + output, mask, token)


def _image_spans(images: PromptImages) -> tuple[ImageSpan, ...]:
    return tuple(
        ImageSpan(tile.key, int(tile.positions[0]), int(tile.positions[-1]) + 1, images.is_bidirectional)
        for tile in images.tiles
    )


def _stream_interval(request: GenerateRequest) -> float:
    if not (request.stream or request.attempt.number):  # a retry must soon show that it makes progress
        return NON_STREAMING_INTERVAL_S
    return OVERLOADED_INTERVAL_S if request.attempt.is_overloaded else STREAM_INTERVAL_S


def _token_masker(model: ServedModel, prompt: TokenizedPrompt) -> TokenMasker:
    tokenizer, spec = model.tokenizer, prompt.grammars.spec
    end_tag = (
        tokenizer.encode(TextPrompt("\n" + spec.reasoning_tags.end, False)) if spec.reasoning_tags else []
    )
    matchers = [matcher.deep_copy() for matcher in prompt.grammars.matchers]
    bans = prompt.bans and replace(prompt.bans, output=[])
    return TokenMasker(
        model.vocabulary.size, prompt.eos_tokens, matchers, spec.reasoning_budget, end_tag, bans
    )


def _eos_tokens(model: ServedModel, request: GenerateRequest) -> frozenset[int]:
    tokenizer, first = model.tokenizer, request.prompts[0]
    if isinstance(first, TextPrompt) and first.suffix and tokenizer.infill:
        return tokenizer.eos_tokens | tokenizer.infill.end_tokens
    return tokenizer.eos_tokens


def _token_bans(model: ServedModel, request: GenerateRequest, eos_tokens: frozenset[int]) -> TokenBans | None:
    tokenizer, vocabulary, allowed = model.tokenizer, model.vocabulary, None
    vocabulary.check_token_ids(list(request.stop_token_ids), "stop_token_ids")
    if not (request.allowed_token_ids or request.bad_words or request.min_tokens):
        return None
    if request.allowed_token_ids:
        vocabulary.check_token_ids(list(request.allowed_token_ids), "allowed_token_ids")
        allowed = np.isin(np.arange(vocabulary.size), request.allowed_token_ids)
    # A word has other tokens after a space than at the start of a text.
    spellings = {space + word.strip() for word in request.bad_words for space in ("", " ")}
    words = [ids for text in sorted(spellings) if (ids := tokenizer.encode(TextPrompt(text, False)))]
    stop_tokens = [token for token in (*eos_tokens, *request.stop_token_ids) if token < vocabulary.size]
    return TokenBans(allowed, words, request.min_tokens, stop_tokens)


def prompt_outputs(model: ServedModel, request: GenerateRequest, prompt: TokenizedPrompt) -> PromptOutputs:
    """Return what the request asks to be told about a prompt, with its logprobs yet to be computed."""
    for_echo = _calculator(model, request.logprobs if request.echo else None)
    for_prompt = _calculator(model, request.prompt_logprobs, with_ranks=True)
    return PromptOutputs(
        echo_text=prompt.echo_text,
        echo_scorer=PromptScorer(for_echo, prompt.token_ids) if for_echo else None,
        token_ids=tuple(prompt.token_ids) if request.return_token_ids else (),
        scorer=PromptScorer(for_prompt, prompt.token_ids) if for_prompt else None,
    )


def _check_logprob_counts(request: GenerateRequest, prompts: list[TokenizedPrompt]) -> None:
    of_prompts = "prompt tokens", sum(len(prompt.token_ids) for prompt in prompts), MAX_PROMPT_LOGPROBS
    of_outputs = (
        "output tokens at 'max_tokens'",
        sum(each.max_tokens for each in prompts),
        MAX_OUTPUT_LOGPROBS,
    )
    asked = [
        ("logprobs", request.logprobs if request.echo else None, *of_prompts),
        ("prompt_logprobs", request.prompt_logprobs, *of_prompts),
        ("logprobs", request.logprobs, *of_outputs),
    ]
    for param, num_top, kind, num_tokens, limit in asked:
        if num_top is not None and (total := num_tokens * (1 + num_top) * request.n) > limit:
            raise InvalidRequest(
                f"The response would have {total:,} logprobs of {kind}, and the limit is "
                f"{limit:,}. Lower '{param}' or 'n', or send fewer prompts.",
                param,
            )


def _calculator(
    model: ServedModel, num_top: int | None, with_ranks: bool = False
) -> LogprobsCalculator | None:
    return (
        None if num_top is None else LogprobsCalculator(model.byte_vocabulary().tokens, num_top, with_ranks)
    )


def _tokenize(model: ServedModel, request: GenerateRequest, prompt: Prompt) -> tuple[EncodedPrompt, bool]:
    """Encode a prompt, cut if the request allows that, and return whether it was."""
    encode = partial(model.encode, salt=request.cache_salt)
    if not (request.truncate_prompt_tokens or request.drops_old_turns):
        return encode(prompt), False
    whole, limit = encode(prompt, must_fit=False), _prompt_limit(model, request)
    if len(token_ids := whole.token_ids) <= limit:
        return whole, False
    if request.drops_old_turns and isinstance(prompt, ChatPrompt):
        shorter = encode(_shorten_chat(model, request, prompt, limit), must_fit=False)
        return shorter, len(shorter.token_ids) < len(token_ids)
    if whole.images:
        raise ContextLengthExceeded(
            f"The prompt has {len(token_ids)} tokens, and cutting it to {limit} might cut through an image. "
            "Send `truncation: auto` to drop old turns instead.",
            "truncate_prompt_tokens",
        )
    return EncodedPrompt(token_ids[-limit:] if request.truncation_side == "left" else token_ids[:limit]), True


def _prompt_limit(model: ServedModel, request: GenerateRequest) -> int:
    """Return `truncate_prompt_tokens` if it is a number of tokens, or else what the output leaves."""
    if (limit := request.truncate_prompt_tokens or -1) != -1:
        return limit
    wanted = model.context_length // 4 if request.max_tokens is None else request.max_tokens
    return max(1, model.context_length - min(model.config.max_tokens, wanted))


def _shorten_chat(model: ServedModel, request: GenerateRequest, chat: ChatPrompt, limit: int) -> ChatPrompt:
    """Drop the fewest old turns that make a chat fit. If the last alone is too long, cut its texts too."""

    def length(shorter: ChatPrompt) -> int:
        return len(model.encode(shorter, must_fit=False, salt=request.cache_salt).token_ids)

    starts = [0, *cut_points(chat)]
    fewest = bisect_left(starts, True, key=lambda start: length(resume_at(chat, start)) <= limit)
    if fewest < len(starts):
        return resume_at(chat, starts[fewest])
    last = resume_at(chat, starts[-1])
    has_own_limit = request.max_tokens is not None or (request.truncate_prompt_tokens or -1) != -1
    if not has_own_limit and length(last) < model.context_length:  # `max_tokens` is lowered instead
        return last
    sizes = range(1, max(len(message["content"]) for message in last.messages))
    most = bisect_left(sizes, True, key=lambda size: length(keep_ends(last, size)) > limit)
    if not most:
        message = (
            f"The instructions and the tools alone are over the {limit} tokens that the prompt may have."
        )
        raise ContextLengthExceeded(message, prompt_param(chat))
    return keep_ends(last, most)


def _resolve_sampling_params(
    model: ServedModel, request: GenerateRequest, spec: OutputSpec
) -> SamplingParams:
    """Fill the parameters that the request left unset from the server's config, or else from the model's."""
    defaults = model.defaults.sampling | model.config.sampling.given
    if spec.expects_reasoning:
        defaults |= model.config.thinking_sampling.given
    suppressed = {
        token: _SUPPRESSING_BIAS
        for token in model.defaults.suppress_tokens
        if 0 <= token < model.vocabulary.size
    }
    filled = {key: defaults[key] for key in request.unset & defaults.keys()}
    return replace(request.sampling, **filled, logit_bias=suppressed | request.sampling.logit_bias)


def _resolve_max_tokens(model: ServedModel, request: GenerateRequest, prompt: Prompt, length: int) -> int:
    """Return the output's token limit, or refuse a prompt whose `length` leaves too little room for it."""
    if length == 0:
        raise InvalidRequest("The prompt is empty.", prompt_param(prompt))
    requested = max(1, model.context_length - length) if request.max_tokens is None else request.max_tokens
    max_tokens = min(requested, model.config.max_tokens)
    if length + max_tokens > model.context_length:
        raise ContextLengthExceeded(
            f"The prompt has {length} tokens and the answer may take {max_tokens}, "
            f"but the context of '{request.target.model}' holds {model.context_length}.",
            prompt_param(prompt),
        )
    if request.min_tokens > max_tokens:
        raise InvalidRequest(
            f"'min_tokens' is more than the {max_tokens} that this output may have.", "min_tokens"
        )
    return max_tokens
