"""The engine's asynchronous front end: it takes requests on an event loop and streams their outputs."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from app.config import GeneratorConfig
from app.engine.adapter_loader import AdapterLoader
from app.engine.images.inputs import ImageReader
from app.engine.images.loading import image_encoder, seeing_config
from app.engine.input_processor import TokenizedPrompt, process_inputs
from app.engine.loading import load_base_model
from app.engine.parent_request import ParentRequest, StepOutputs
from app.engine.pipeline.executor import StageExecutor
from app.engine.served_model import ServedModel
from app.errors import LoadError, RoundhouseError
from app.lora.cache import AdapterCache
from app.messages import (
    AdapterFiles,
    AdapterState,
    ChatPrompt,
    Delta,
    DetokenizeRequest,
    GenerateRequest,
    LoadAdapterRequest,
    ModelInfo,
    Prompt,
    Result,
    Started,
    Target,
    TokenizeRequest,
    TokenizerInfoRequest,
    UnaryRequest,
)
from app.sources.adapter_files import adapter_fingerprint
from app.sources.digests import fingerprint, steered_fingerprint
from app.sources.tokenizer_files import tokenizer_files
from app.text.loading import TokenizerLoader


class AsyncEngine:
    """Serves one base model and its LoRA adapters, like vLLM's `AsyncLLM`.

    The engine core runs the model on its own thread. There is no list of adapters: a request's target gives
    its adapter's files, which are loaded on first use.
    """

    def __init__(
        self,
        name: str,
        config: GeneratorConfig,
        folder: Path,
        threads: int,
        draft: Path | None = None,
        executor: StageExecutor | None = None,
    ) -> None:
        self._name = name
        base = load_base_model(config, folder, threads, draft, executor)
        spec = base.runner.spec
        tokenizers = TokenizerLoader(folder, spec.vocab_size, config.tool_format)
        image_reader, vocabulary = None, tokenizers.base.vocabulary.backend
        if multimodal := seeing_config(folder):
            image_reader = ImageReader.load(multimodal, config.images, tokenizer_files(folder), vocabulary)
        self._base_model = ServedModel(
            fingerprint([], base.fingerprint, tokenizers.fingerprint),
            config,
            base.context_length,
            tokenizers.base,
            tokenizers.defaults(),
            directions=base.directions,
            image_reader=image_reader,
        )
        profile = self._base_model.profile
        loader = AdapterLoader(self._base_model, folder, base.runner, tokenizers)
        self._adapters = AdapterCache(
            loader.load, loader.estimate_bytes, int(config.adapter_cache_gb * 2**30)
        )
        self.info = ModelInfo(
            fingerprint=self._base_model.fingerprint,
            device="+".join(spec.devices),
            dtype=spec.dtype,
            runtime=spec.runtime,
            max_length=base.context_length,
            tool_format=profile.tool_format,
            steering=base.directions,
            takes_images=image_reader is not None,
            warnings=tuple(
                filter(None, [*base.warnings, profile.warning, self._base_model.defaults.warning])
            ),
        )
        self._outputs = StepOutputs()
        self._slow_threads = ThreadPoolExecutor(64)  # so that grammars and images cannot hold up plain text
        encoder = image_encoder(config, multimodal, folder, threads) if image_reader else None
        self._core = base.start_engine(self._outputs.flush, config.power_percent, encoder)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        """Yield `Started` once the request is scheduled, and then the deltas of all its choices.

        Closing or cancelling the generator aborts the request and frees its KV blocks.
        """
        phases = [("adapter_load", time.monotonic())] if request.target.adapter else []
        async with self._use_model(request.target) as model:
            phases.append(("tokenize", time.monotonic()))
            prompts = await self._process_inputs(model, request)
            phases.append(("queue", time.monotonic()))
            parent = ParentRequest(self._core, self._outputs, model, request, prompts)
            try:
                # The first choice starts alone, so that the others hit the prefix cache.
                parent.submit(max_running=1)
                started = cast(Started, await parent.next_output())
                phases.append(("prefill", parent.scheduled_at))
                yield replace(started, timeline=tuple((phase, time.monotonic() - at) for phase, at in phases))
                while parent.running:
                    yield await parent.next_output()
            finally:
                parent.abort()

    async def call(self, request: UnaryRequest[Result]) -> Result:
        """Ask the tokenizer, or load an adapter. Using a target's model is what loads its adapter."""
        async with self._use_model(request.target) as model:
            if isinstance(request, TokenizeRequest):
                tokenize = partial(model.tokenize, request.prompt, request.cache_salt)
                return cast(Result, await self._on_thread(tokenize, _is_slow(request.prompt)))
            if isinstance(request, DetokenizeRequest):
                return cast(Result, await asyncio.to_thread(model.decode, request.tokens))
            if isinstance(request, TokenizerInfoRequest):
                config = model.tokenizer.config
                return cast(Result, config.named_tokens | {"chat_template": config.default})
            assert isinstance(request, LoadAdapterRequest)
            return cast(Result, model.fingerprint)

    async def preload(self, adapters: list[AdapterFiles]) -> None:
        """Load adapters before they are requested. A failure is only reported in `adapter_states`."""
        for files in adapters:
            with suppress(RoundhouseError):
                async with self._adapters.use(files):
                    pass

    def adapter_states(self) -> dict[str, AdapterState]:
        """Return the state of each adapter that is loading, loaded or failed, by its digest."""
        return self._adapters.states()

    @property
    def power_percent(self) -> int:
        return self._core.power_percent

    def set_power(self, percent: int) -> None:
        """Change the share of time that the engine may compute."""
        self._core.set_power(percent)

    def check_health(self) -> None:
        """Raise `ReplicaLost` if the engine core has stopped or is stuck."""
        self._core.check_health()

    def stats(self) -> dict[str, int]:
        return self._core.stats() | self._adapters.stats()

    def close(self) -> None:
        """Fail the remaining requests, and stop all threads."""
        self._core.close()
        self._adapters.close()
        self._slow_threads.shutdown(cancel_futures=True)

    @asynccontextmanager
    async def _use_model(self, target: Target) -> AsyncIterator[ServedModel]:
        """Check the target's name and fingerprint, and keep its adapter in memory during the block."""
        target.check_name(self._name)
        if target.adapter is None:
            target.check(self._base_model.fingerprint)
            yield self._base_model
            return
        base = self._base_model
        weights = adapter_fingerprint(base.fingerprint, target.adapter.digest)
        target.check(
            steered_fingerprint(weights, base.directions, base.config.default_steering(target.model))
        )
        try:
            async with self._adapters.use(target.adapter) as model:
                yield model
        except LoadError as error:
            raise LoadError(f"Adapter '{target.model}': {error.message}") from None

    async def _process_inputs(self, model: ServedModel, request: GenerateRequest) -> list[TokenizedPrompt]:
        is_slow = bool(request.constraint) or any(map(_is_slow, request.prompts))
        return await self._on_thread(partial(process_inputs, model, request), is_slow)

    async def _on_thread(self, work: Callable[[], Result], is_slow: bool) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._slow_threads if is_slow else None, work)


def _is_slow(prompt: Prompt) -> bool:
    return isinstance(prompt, ChatPrompt) and bool(prompt.tools or prompt.images)
