"""Seeded mutations of what our own parsers read. `FUZZ_ROUNDS` makes a run longer."""

import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from app.engine.input_processor import process_inputs
from app.errors import LoadError
from app.kernels.cpu import weight_cache
from app.kernels.cpu.panels import Panels
from app.sources import fetch
from app.text.history import write_calls
from app.text.output_parser import OutputParser
from app.text.tool_formats import CALL_TEMPLATES
from tests.text.scripted import asked
from tests.text.test_tool_formats import CALLS, TOOLS, template_writing

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
GGUF_FILES = sorted(Path(__file__).parents[1].glob("gguf_families/*.gguf"))


def mutated(draw, content, length):
    """`content` with a few changes among its first `length` bytes."""
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(min(length, len(content)) or 1)
        size = draw.choice([1, 1, 1, 4, 8])
        content[at : at + size] = draw.choice(
            [b"\0" * size, b"\xff" * size, draw.randbytes(size), b"\1", b""]
        )
    return bytes(content)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", CALL_TEMPLATES)
def test_the_output_parser_takes_any_text_however_it_is_cut(model, name):
    spec = process_inputs(model(template_writing(name)), asked(TOOLS))[0].grammars.spec
    words = re.findall(r"<[^<>]*>|\w+|.", write_calls(name, CALLS), re.DOTALL)

    def parse(pieces):
        parser = OutputParser(spec)
        for piece in pieces:
            parser.push(piece)
        parser.finish()
        return parser.take()

    for seed in range(15 * ROUNDS):
        draw, changed = random.Random(seed), words[:]
        for _ in range(draw.randint(1, 6)):
            at = draw.randrange(len(changed))
            changed[at : at + draw.randrange(3)] = draw.choices(words, k=draw.randrange(3))
        text = "".join(changed)
        assert parse([text]) == parse(text), (seed, text)


def test_a_damaged_gguf_header_is_read_or_refused(tmp_path):
    outcomes = set()
    for seed in range(25 * ROUNDS):
        draw = random.Random(seed)
        source = draw.choice(GGUF_FILES).read_bytes()
        (file := tmp_path / f"{seed}.gguf").write_bytes(mutated(draw, source, draw.choice([1500, 12000])))
        outcome = "refused"
        with suppress(LoadError):
            outcome = (fetch(str(file)) / "config.json").is_file()
        outcomes.add(outcome)
    assert outcomes == {True, "refused"}


def test_a_damaged_packed_weight_is_packed_again():
    panels = Panels.pack(torch.randn(40, 24, generator=torch.Generator().manual_seed(0)))

    def load():
        [part] = weight_cache.load_or_pack("model", ["key"], lambda: [panels], None)
        return part.layout, part.out_features, part.data.tolist()

    expected, folder = load(), weight_cache.entry_path("model", ["key"]).parent
    for seed in range(100 * ROUNDS):
        draw = random.Random(seed)
        file = draw.choice(sorted(folder.iterdir()))
        content = file.read_bytes()
        file.unlink()  # it is mapped
        other = json.dumps(draw.choice([None, 1, "x", [], {}, [1], [[]], [{}], ["x"]])).encode()
        file.write_bytes(other if draw.random() < 0.1 else mutated(draw, content, draw.choice([140, 10**6])))
        assert load() == expected, seed
