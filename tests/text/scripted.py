"""A model without weights, whose logits follow a script."""

from dataclasses import replace

import numpy as np

from app.engine.input_processor import make_engine_request, process_inputs
from app.messages import ChatPrompt, GenerateRequest, SamplingParams, Target, TextPrompt
from app.text.output_processor import PromptOutputs
from tests.text.asking import Answer

HELLO = [{"role": "user", "content": "Hello"}]


def asked(tools=(), thinking=None, **options):
    chat = ChatPrompt(HELLO, {} if thinking is None else {"enable_thinking": thinking}, tools=tools)
    return GenerateRequest(Target("m"), chat, **{"max_tokens": 300} | options)


def play(model, request, script="", seed=0):
    """The answer of a model that writes `script` and then wants to end, and otherwise picks at random."""
    deltas, size = [], model.vocabulary.size
    request = replace(request, sampling=SamplingParams(temperature=2, seed=seed))
    [prompt] = process_inputs(model, request)
    child = make_engine_request(model, request, prompt, 0, PromptOutputs(), deltas.append)
    wishes = [*model.encode(TextPrompt(script, False)).token_ids, 2] if script else []
    tokens = child.sequence.tokens
    while True:
        logits = np.zeros(size, np.float32)
        logits[wishes[:1]] = 200
        tokens.append(child.sampler.sample(logits, tokens, child.listener.next_mask()))
        wishes = wishes[tokens[-1:] == wishes[:1] :]
        if not child.listener.on_token(tokens[-1], logits):
            return Answer.of(0, deltas)
