"""Our generator's engine, driven with token ids."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from app.engine.engine_thread import STEP_TIMEOUT_S
from app.engine.loading import load_base_model
from app.engine.request import EngineRequest
from app.engine.sampler import LogitsRow, Sampler, TokenMask
from app.engine.sequence import PrefixCacheKey, Sequence
from app.errors import RoundhouseError
from app.kernels.interface import LoRAHandle
from app.messages import AdapterFiles, SamplingParams
from app.models.interface import Logits
from benchmarks.gpu.weights import Decoder

GREEDY = SamplingParams(temperature=0)


class Request(NamedTuple):
    prompt: list[int]
    length: int  # of the answer
    adapter: str | None = None
    sampling: SamplingParams = GREEDY
    forced: list[int] | None = None  # the answer, so that near-ties cannot part two runs that are compared


@dataclass
class Answer:
    """A job's listener, which keeps all that it hears."""

    request: Request
    vocab_size: int
    meter: Callable[[], float]
    tokens: list[int] = field(default_factory=list)
    logits: list[LogitsRow] = field(
        default_factory=list
    )  # that each token was chosen from, if they were read
    readings: list[float] = field(default_factory=list)  # of the meter, at each token
    done: Future[None] = field(default_factory=Future)

    def on_start(self, cached_tokens: int) -> None:
        """Every prompt is new, so none has cached tokens."""

    def on_prompt_logits(self, position: int, logits: Logits) -> None:
        """No prompt is scored."""

    def next_mask(self) -> TokenMask | None:
        forced = self.request.forced
        return np.arange(self.vocab_size) == forced[len(self.tokens)] if forced else None

    def on_token(self, token: int, logits: LogitsRow | None) -> bool:
        self.readings.append(self.meter())
        self.tokens.append(token)
        if logits is not None:
            self.logits.append(logits.copy())
        if len(self.tokens) == self.request.length:
            self.done.set_result(None)
        return not self.done.done()

    def on_error(self, error: RoundhouseError) -> None:
        self.done.set_exception(error)

    @property
    def per_step(self) -> float:
        """How far the meter moves in a decode step. The median leaves out steps that read others' prompts."""
        return float(np.median(np.diff(self.readings)))


class Driver:
    def __init__(self, model: Decoder, runtime: str | None = None) -> None:
        config = model.setting.generator_config(model.folder, runtime)
        base = load_base_model(config, model.folder, model.setting.threads)
        self.model = model
        self.spec = base.runner.spec
        self.warnings = base.warnings
        self._runner = base.runner
        self._engine = base.start_engine()
        self._loras: dict[str, LoRAHandle] = {}

    def load(self, name: str) -> None:
        folder = self.model.adapter(name)
        self._loras[name] = self._runner.load_adapter(
            folder, AdapterFiles("base", str(folder), None, name)
        ).lora

    def evict(self, name: str) -> None:
        del self._loras[name]

    def run(
        self,
        requests: list[Request],
        needs_logits: bool = False,
        meter: Callable[[], float] = time.perf_counter,
    ) -> list[Answer]:
        """All at once, so that they share their steps."""
        answers = [Answer(request, self.spec.vocab_size, meter) for request in requests]
        for answer in answers:
            prompt, length, adapter, sampling, _ = answer.request
            lora, sampler = self._loras[adapter] if adapter else None, Sampler(sampling, len(prompt))
            sequence = Sequence(list(prompt), PrefixCacheKey(adapter or "base"), len(prompt) + length, lora)
            self._engine.submit(EngineRequest(sequence, sampler, answer, needs_logits=needs_logits))
        for answer in answers:
            answer.done.result(STEP_TIMEOUT_S)
        return answers

    def close(self) -> None:
        """It keeps its spec, and lets go of the weights."""
        self._engine.close()
        del self._engine, self._runner, self._loras
