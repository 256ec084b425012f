"""A base model and its adapters behind one call: a request in, events out."""

import asyncio
import math
from collections.abc import AsyncGenerator
from dataclasses import astuple, dataclass
from pathlib import Path

from app.chat import tokenizer
from app.chat.reply import Event, Reply
from app.chat.text import Detokenizer, StopStrings
from app.config import GeneratorConfig
from app.devices import dtype_name
from app.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    LoadError,
    ModelIdentityMismatch,
    RoundhouseError,
)
from app.generation import adapters as peft_files
from app.generation.engine import Engine, Job
from app.generation.loading import load_base
from app.generation.sampling import Sampler
from app.generation.scheduler import Sequence
from app.kernels.interface import Lora
from app.messages import Chat, Delta, GenerateRequest, ModelInfo, Prompt, Started, Target, Text
from app.sources import fingerprint

# A delta costs Ray about as much CPU as a token costs the model, so all streams share one allowance.
DELTAS_PER_SECOND = 30
SHORTEST_INTERVAL_S = 0.05


@dataclass(frozen=True)
class Model:
    """What a name stands for: the base alone, or with one adapter."""

    fingerprint: str
    end_tokens: frozenset[int]
    lora: Lora | None = None
    dialect: tokenizer.Dialect = tokenizer.AS_BASE


class TextGenerator:
    def __init__(
        self,
        name: str,
        config: GeneratorConfig,
        folder: Path,
        adapters: dict[str, Path],
        threads: int,
        draft: Path | None = None,
    ) -> None:
        self._config = config
        self._base = base = load_base(config, folder, threads, draft)
        self._tokenizer = tokenizer.Tokenizer(folder, base.decoder.vocab_size)
        text_files = [path for file in tokenizer.FILES if (path := folder / file).is_file()]
        bare = Model(fingerprint(text_files, base.fingerprint), self._tokenizer.end_tokens())
        self._warnings = list(base.warnings)
        self._models = {name: bare} | {
            key: self._load_adapter(key, path, bare) for key, path in adapters.items()
        }

        kernels = base.decoder.kernels
        self.info = ModelInfo(
            fingerprint=bare.fingerprint,
            device=kernels.device.type,
            dtype=dtype_name(kernels.dtype),
            runtime=kernels.name,
            max_length=base.context_length,
            adapters={key: self._models[key].fingerprint for key in adapters},
            warnings=tuple(self._warnings),
        )
        self._streams = 0
        self._engine = Engine(base.decoder, base.scheduler, base.speculator)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        """Closing or cancelling this frees the request's KV blocks."""
        model = self._model(request.target)
        prompt = await self.tokenize(request.target, request.prompt)
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        reply = Reply(
            fingerprint=model.fingerprint,
            prompt_tokens=len(prompt),
            max_tokens=self._max_tokens(request, len(prompt)),
            end_tokens=frozenset() if request.ignore_eos else model.end_tokens,
            detokenizer=Detokenizer(self._tokenizer.backend, not isinstance(request.prompt, Chat)),
            stops=StopStrings(request.stop),
            interval=self._interval if request.stream else lambda: math.inf,
            send=lambda event: loop.call_soon_threadsafe(events.put_nowait, event),
        )
        job = Job(
            Sequence(prompt, model.fingerprint, limit=len(prompt) + reply.max_tokens),
            model.lora,
            Sampler(request.sampling, len(prompt)),
            reply,
        )
        self._engine.submit(job)
        self._streams += request.stream
        try:
            while True:
                event = await events.get()
                if isinstance(event, RoundhouseError):
                    raise event
                yield event
                if isinstance(event, Delta) and event.finish_reason:
                    return
        finally:
            self._streams -= request.stream
            self._engine.cancel(job)

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        dialect = self._model(target).dialect
        self._refuse_hopeless(prompt)
        return await asyncio.to_thread(self._tokenizer.encode, prompt, dialect)

    async def detokenize(self, target: Target, ids: list[int]) -> str:
        self._model(target)
        self._refuse_hopeless(ids)
        return await asyncio.to_thread(self._tokenizer.decode, ids)

    def check_health(self) -> None:
        self._engine.check_health()

    def stats(self) -> dict[str, int]:
        return self._engine.stats()

    def close(self) -> None:
        self._engine.close()

    def _load_adapter(self, name: str, folder: Path, bare: Model) -> Model:
        try:
            adapter = peft_files.load_adapter(folder, self._base.decoder)
            dialect = tokenizer.Dialect.read(folder)
            end_tokens = self._tokenizer.end_tokens(dialect)
        except LoadError as error:
            raise LoadError(f"Adapter '{name}': {error.message}") from error
        if adapter.trained_on and Path(adapter.trained_on).name != Path(self._config.source).name:
            self._warnings.append(f"Adapter '{name}' fits, but was trained on '{adapter.trained_on}'.")
        files = [folder / peft_files.CONFIG, folder / peft_files.WEIGHTS]
        return Model(
            fingerprint(files, bare.fingerprint, *astuple(dialect)), end_tokens, adapter.lora, dialect
        )

    def _model(self, target: Target) -> Model:
        if target.model not in self._models:
            loaded = ", ".join(self._models)
            raise ModelIdentityMismatch(
                f"This replica has loaded {loaded}, not the requested '{target.model}'."
            )
        model = self._models[target.model]
        target.check(model.fingerprint)
        return model

    def _refuse_hopeless(self, prompt: Prompt) -> None:
        """Tokenising megabytes takes long, and their length alone shows that they cannot fit."""
        match prompt:
            case Text(text):
                size = len(text)
            case Chat(messages):
                size = sum(len(message["content"]) + 1 for message in messages)
            case _:
                size = len(prompt)
        context = self._base.context_length
        if size > context * self._tokenizer.longest_token:
            unit = "tokens" if isinstance(prompt, list) else "characters"
            raise ContextLengthExceeded(
                f"The input has {size} {unit}, and the context holds {context} tokens.", _field(prompt)
            )

    def _max_tokens(self, request: GenerateRequest, prompt_tokens: int) -> int:
        if prompt_tokens == 0:
            raise InvalidRequest("The prompt is empty.", _field(request.prompt))
        context = self._base.context_length
        wanted = min(request.max_tokens or max(1, context - prompt_tokens), self._config.max_tokens)
        if prompt_tokens + wanted > context:
            raise ContextLengthExceeded(
                f"The prompt has {prompt_tokens} tokens and the answer may take {wanted}, "
                f"but the context of '{request.target.model}' holds {context}.",
                _field(request.prompt),
            )
        return wanted

    def _interval(self) -> float:
        return max(SHORTEST_INTERVAL_S, self._streams / DELTAS_PER_SECOND)


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
