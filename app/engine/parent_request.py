"""A request's choices, and the way of their outputs from the engine's thread to the event loop."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from app.engine.engine_thread import EngineThread
from app.engine.input_processor import TokenizedPrompt, make_engine_request, prompt_outputs
from app.engine.request import EngineRequest
from app.engine.served_model import ServedModel
from app.errors import RoundhouseError
from app.messages import Delta, GenerateRequest, Started
from app.text.output_processor import ChoiceScheduled, OutputEvent, PromptOutputs


class StepOutputs:
    """Collects a step's events on the engine's thread, so that each event loop gets them all at once."""

    def __init__(self) -> None:
        self._events: dict[
            asyncio.AbstractEventLoop, list[tuple[asyncio.Queue[OutputEvent], OutputEvent]]
        ] = {}

    def add(
        self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[OutputEvent], event: OutputEvent
    ) -> None:
        self._events.setdefault(loop, []).append((queue, event))

    def flush(self) -> None:
        while self._events:
            loop, events = self._events.popitem()
            with suppress(RuntimeError):  # the loop is closed, so its requests have been cancelled
                loop.call_soon_threadsafe(_enqueue, events)


def _enqueue(events: list[tuple[asyncio.Queue[OutputEvent], OutputEvent]]) -> None:
    for queue, event in events:
        queue.put_nowait(event)


class ParentRequest:
    """The choices of one request. It submits each to the engine core, and merges their outputs.

    Choices are numbered prompt by prompt, `n` for each. Those that finished before a failover are skipped.
    A prompt's first choice runs ahead of its others, which then reuse its KV and its prompt logprobs.
    """

    def __init__(
        self,
        core: EngineThread,
        outputs: StepOutputs,
        model: ServedModel,
        request: GenerateRequest,
        prompts: list[TokenizedPrompt],
    ) -> None:
        self._core, self._model, self._request, self._prompts = core, model, request, prompts
        finished = {choice for choice, progress in request.attempt.progress.items() if progress.finished}
        self._waiting = deque(choice for choice in range(len(prompts) * request.n) if choice not in finished)
        self.running: dict[int, EngineRequest] = {}
        self._events = asyncio.Queue[OutputEvent]()
        self._outputs, self._loop = outputs, asyncio.get_running_loop()
        self._started = False
        self.scheduled_at = 0.0  # when its first choice joined the batch
        self._cached_tokens: dict[int, int] = {}  # by choice, until its first delta reports them
        self._prompt_outputs: dict[int, PromptOutputs] = {}  # by the prompt's index
        self._prefilling: set[int] = set()  # the choices that a prompt's others wait for

    def submit(self, max_running: int) -> None:
        """Add waiting choices to the engine core, until it has `max_running` of them."""
        request = self._request
        while self._waiting and len(self.running) < max_running:
            index = (choice := self._waiting[0]) // request.n
            if any(other // request.n == index for other in self._prefilling):
                return
            if index not in self._prompt_outputs and choice not in request.attempt.progress:
                self._prompt_outputs[index] = prompt_outputs(self._model, request, self._prompts[index])
                self._prefilling.add(choice)
            about_prompt = (
                PromptOutputs() if choice in request.attempt.progress else self._prompt_outputs[index]
            )
            child = make_engine_request(
                self._model, request, self._prompts[index], choice, about_prompt, self._send
            )
            self.running[self._waiting.popleft()] = child
            self._core.submit(child)

    async def next_output(self) -> Started | Delta:
        """Wait for the next output of any choice's `OutputProcessor`, or raise its error."""
        while True:
            event = await self._events.get()
            if isinstance(event, RoundhouseError):
                raise event
            if isinstance(event, Delta):
                self._prefilling.discard(event.choice)
                if event.finish_reason:
                    del self.running[event.choice]
                self.submit(self._model.config.max_running_choices)
                cached = self._cached_tokens.pop(event.choice, 0)
                return replace(event, cached_tokens=cached) if cached else event
            if not self._started:
                self._started = True
                num_prompt_tokens = sum(len(prompt.token_ids) for prompt in self._prompts)
                first = self._prompts[0]
                counts = num_prompt_tokens, event.cached_tokens
                return Started(
                    first.steering.model_fingerprint,
                    *counts,
                    first.sampling_params,
                    first.grammars.ignored,
                    first.steering.header,
                    sum(prompt.truncated for prompt in self._prompts),
                )
            # Usage counts each prompt's cache hit once: for its first choice, and not again after a failover.
            if event.choice % self._request.n == 0 and event.choice not in self._request.attempt.progress:
                self._cached_tokens[event.choice] = event.cached_tokens

    def _send(self, event: OutputEvent) -> None:
        self.scheduled_at = self.scheduled_at or time.monotonic()
        self._outputs.add(self._loop, self._events, event)
        # Under overload, requests start just before their queue timeout. Unless the ingress hears of the
        # start before the step, the timeout would cancel the request and waste its prefill.
        if self._request.attempt.is_overloaded and isinstance(event, ChoiceScheduled):
            self._outputs.flush()

    def abort(self) -> None:
        """Remove the unfinished choices from the engine core."""
        for child in self.running.values():
            self._core.cancel(child)
