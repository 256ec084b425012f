import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from app.chat.text import Detokenizer, StopStrings
from tests.checkpoints import SMOLLM


def test_a_split_character_is_sent_whole():
    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer, "你好，鑫淼 🧑‍🚀 naïve"  # noqa: RUF001
    detokenizer = Detokenizer(tokenizer, [])
    pieces = [detokenizer.push(token) for token in tokenizer.encode(text).ids]
    assert "" in pieces
    assert "".join(pieces) == text


def test_a_continuation_keeps_its_leading_space():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert Detokenizer(tokenizer, [0]).push(1) == " b"
    assert Detokenizer(tokenizer, []).push(1) == "b"


@pytest.mark.parametrize("seed", range(200))
def test_stop_strings_cut_at_the_same_place_however_the_text_arrives(seed):
    rng = random.Random(seed)
    text, *stops = ("".join(rng.choices("abc", k=size)) for size in (20, 3, 4, 2 + seed % 4))
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    wanted = min((text[: ends[0]].removesuffix(stop) for stop in stops), key=len) if ends else text

    watcher, sent, rest = StopStrings(tuple(stops)), "", text
    while rest and not watcher.found:
        size = rng.randint(1, 6)
        sent, rest = sent + watcher.push(rest[:size]), rest[size:]
    assert (sent + watcher.flush(), watcher.found) == (wanted, bool(ends))
