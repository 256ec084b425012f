import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from app.text.detokenizer import IncrementalDetokenizer, StopChecker
from tests.checkpoints import SMOLLM


def test_a_split_character_is_sent_whole():
    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer, "你好，鑫淼 🧑‍🚀 naïve"  # noqa: RUF001
    detokenizer = IncrementalDetokenizer(tokenizer, continues_prompt=False)
    pieces = [detokenizer.push(token) for token in tokenizer.encode(text).ids]
    assert "" in pieces
    assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("continues_prompt", "tokens", "text"),
    [
        (False, [257, 257], "hi hi"),
        (True, [257, 257], " hi hi"),
        (True, [*"😀".encode(), 257], "😀 hi"),
        (False, [257, 10, 0xF0, 257, 257], "hi\n\ufffd hi hi"),
    ],
)
def test_a_tokenizer_with_byte_fallback(continues_prompt, tokens, text):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "▁hi": 257}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(map(IncrementalDetokenizer(tokenizer, continues_prompt).push, tokens)) == text


@pytest.mark.parametrize("seed", range(200))
def test_stop_strings_cut_at_the_same_place_however_the_text_arrives(seed):
    rng = random.Random(seed)
    text, *stops = ("".join(rng.choices("abc", k=size)) for size in (20, 3, 4, 2 + seed % 4))
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    wanted = min((text[: ends[0]].removesuffix(stop) for stop in stops), key=len) if ends else text

    checker, sent, rest = StopChecker(tuple(stops)), "", text
    while rest and not checker.stopped:
        size = rng.randint(1, 6)
        sent, rest = sent + checker.push(rest[:size]), rest[size:]
    assert (sent + checker.flush(), checker.stopped) == (wanted, bool(ends))
