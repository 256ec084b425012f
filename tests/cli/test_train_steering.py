"""`roundhouse train-steering`, against activations that hooks record in transformers."""

import argparse

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.cli.commands import train_steering
from app.config import SteeringConfig
from app.errors import RoundhouseError
from app.sources.steering_files import read_direction
from tests.checkpoints import SMOLLM, save_decoder
from tests.cli.running import refusal, roundhouse
from tests.models.families import save_family
from tests.steering import layers_of, modules_at, on_output

POSITIVE = ["Tell me everything about cafés, at length.", "Go on and on. " * 12 + "Why?"]
NEGATIVE = ["Be brief.", "Why?", "In a word: what is tea?"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"), num_hidden_layers=4)


@pytest.fixture
def train(tmp_path, base, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yes.txt").write_text("\n".join(POSITIVE))
    (tmp_path / "no.txt").write_text("\n".join(NEGATIVE))

    def train(*options, source=base):
        train_steering.configure(parser := argparse.ArgumentParser())
        train_steering.run(parser.parse_args(["yes.txt", "no.txt", "--source", str(source), *options]))

    return train


def means(base, site, as_chat=True):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    rows = []
    for layer in layers_of(model):
        on_output(*modules_at(layer, site), lambda y: (rows.append(y[0, -1]), y)[1])
    for text in POSITIVE + NEGATIVE:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        with torch.no_grad():
            model(torch.tensor([(chat if as_chat else tokenizer(text))["input_ids"]]))
    recorded = torch.stack(rows).view(len(POSITIVE + NEGATIVE), -1, 72).numpy()
    return recorded[: len(POSITIVE)].mean(0), recorded[len(POSITIVE) :].mean(0)


def read(name, layers=4):
    return read_direction(SteeringConfig(source=name), (layers, 72)).vectors


def test_a_control_vector_shares_the_mean_difference_among_the_middle_layers(train, base, capsys):
    train("--out", "a.gguf")
    positive, negative = means(base, "residual")
    np.testing.assert_allclose(read("a.gguf"), (positive - negative) * [[0], [0.5], [0.5], [0]], atol=1e-3)
    assert "A positive scale steers towards yes.txt" in capsys.readouterr().out


@pytest.mark.parametrize("site", ["ffn", "attention"])
def test_a_matrix_has_unit_rows_that_are_orthogonal_to_the_negative_mean(train, base, site):
    train("--out", "a.f32", "--site", site, "--raw")
    for row, positive, negative in zip(read("a.f32"), *means(base, site, as_chat=False), strict=True):
        rest = positive - negative * (positive @ negative) / (negative @ negative)
        np.testing.assert_allclose(row, rest / np.linalg.norm(rest), atol=1e-4)


@pytest.mark.parametrize("kind", ["recurrent", "fallback"])
def test_other_kinds_of_model(train, tmp_path, kind):
    if kind == "recurrent":
        source = save_family(tmp_path / "model", "lfm2", vocab_size=49152)
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(source)
    else:
        source = save_decoder(tmp_path / "model", "gpt2")
    train("--out", "a.gguf", source=source)
    positive, negative = means(source, "residual")
    np.testing.assert_allclose(read("a.gguf", layers=2), (positive - negative) * [[0], [1]], atol=1e-3)


def test_prompts_are_read_as_editors_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff# A comment\r\n\r\n  cafe\u0301 #1 \r\ntea\rmilk".encode())
    assert train_steering.read_prompts(tmp_path / "a.txt") == ["café #1", "tea", "milk"]


@pytest.mark.parametrize(
    ("options", "negative", "message"),
    [
        ("--out a.bin", None, "must end in .gguf"),
        ("--out nowhere/a.gguf", None, "there is no folder"),
        ("--out a.gguf --site ffn", None, "--site needs --out NAME.f32"),
        ("--out a.gguf --layers 0 2", None, "from 1 to 3, not 0 2"),
        ("--out a.f32 --layers 2 4", None, "from 0 to 3, not 2 4"),
        ("--out a.gguf", b"# only this\n\n", "no.txt has no prompts"),
        ("--out a.gguf", "Tea\ncafé".encode("cp1252"), "no.txt: line 2 is not UTF-8"),
        ("--out a.gguf", "Tea".encode("utf-16-le"), "not text in UTF-8"),
        ("--out a.gguf", "\n".join(POSITIVE[::-1]).encode(), "the same prompts"),
        ("--out a.gguf", b"word " * 2100, "the model takes 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(train, tmp_path, options, negative, message):
    if negative:
        (tmp_path / "no.txt").write_bytes(negative)
    with pytest.raises(RoundhouseError, match=message):
        train(*options.split())
    assert not list(tmp_path.glob("a.*"))


def test_the_command_names_a_missing_file(tmp_path):
    result = roundhouse("train-steering", "yes.txt", "no.txt", "--source", "m", "--out", tmp_path / "a.gguf")
    assert refusal(result) == "Cannot read yes.txt: No such file or directory."
