"""One request's work is bounded, and holds up no other."""

import asyncio
import threading
from unittest.mock import Mock

import pytest

from app.engine.engine_thread import EngineThread
from app.errors import ContextLengthExceeded, InvalidRequest, ReplicaLost
from app.messages import ChatPrompt, TextPrompt, Tool
from app.text import tokenizer
from app.text.output_processor import LogprobsCalculator
from tests.text.asking import PROMPT, alone, request
from tests.text.scripted import HELLO


def test_a_prompt_is_scored_once_for_all_its_choices(start, monkeypatch):
    generator, prompts, compute, scored = start(), (PROMPT, PROMPT[:9]), LogprobsCalculator.compute, []
    expected = [
        alone(generator, request(prompt=each, echo=True, logprobs=3, max_tokens=0)) for each in prompts
    ]
    monkeypatch.setattr(
        LogprobsCalculator, "compute", lambda *arguments: scored.append(1) or compute(*arguments)
    )
    deltas = alone(generator, request(prompt=prompts, echo=True, logprobs=3, max_tokens=0, n=12)).deltas
    assert len(scored) == len(PROMPT) + 9
    echoed = {delta.choice: list(delta.logprobs) for delta in deltas if delta.logprobs}
    assert echoed == {choice: list(expected[choice // 12].deltas[0].logprobs) for choice in range(24)}


def test_a_response_has_a_limit_on_its_prompt_logprobs(start):
    with pytest.raises(InvalidRequest, match="limit is 2,097,152"):
        alone(start(), request(prompt=(PROMPT,) * 12, echo=True, logprobs=20, n=128))


@pytest.mark.parametrize(
    "prompt",
    [
        TextPrompt("a b " * 100_000),
        ChatPrompt(HELLO, tools=tuple(Tool(f"f{number}", "<|im_end|>" * 80) for number in range(512))),
    ],
    ids=["text", "tools"],
)
def test_a_huge_prompt_is_refused_before_it_is_tokenized_in_full(model, monkeypatch, prompt):
    served, encode, lengths = model("hermes"), tokenizer.encode, []
    served.vocabulary.max_chars_per_token, longest = 100, served.vocabulary.max_chars_per_token
    monkeypatch.setattr(tokenizer, "encode", lambda *given: lengths.append(len(given[1])) or encode(*given))
    try:
        with pytest.raises(ContextLengthExceeded, match="over 32768 tokens"):
            served.encode(prompt)
    finally:
        served.vocabulary.max_chars_per_token = longest
    assert max(lengths) <= 2**15 and sum(lengths) < 400_000


def test_a_step_reaches_the_event_loop_at_once(start):
    generator = start()

    async def run():
        loop, ticks = asyncio.get_running_loop(), []
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *given, **options: ticks.append(given) or wake(*given, **options)
        deltas = [event async for event in generator.generate(request(n=8, ignore_eos=True))]
        return len(deltas), len(ticks)

    deltas, wake_ups = asyncio.run(run())
    assert deltas == 1 + 8 * 40 and wake_ups < 2 * 40 + 5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_crashed_engine_refuses_work_while_it_closes():
    is_closing, may_close = threading.Event(), threading.Event()
    core = Mock(wakeup=threading.Event(), close=lambda: is_closing.set() or may_close.wait())
    core.step.side_effect = RuntimeError
    engine = EngineThread(core, after_step=Mock())
    engine.submit(Mock())
    is_closing.wait()
    with pytest.raises(ReplicaLost):
        engine.submit(Mock())
    may_close.set()
    engine.close()
