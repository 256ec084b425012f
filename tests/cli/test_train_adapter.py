"""`roundhouse train-adapter`, on tiny models."""

import argparse
import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from app.cli.commands import train_adapter
from app.cli.evaluation.client import ModelClient
from app.cli.evaluation.dataset import read_dataset
from app.cli.evaluation.metrics import summarize
from app.cli.evaluation.runner import run_examples
from app.cli.training_rows import read_rows
from app.client import LocalClient
from app.errors import RoundhouseError
from app.sources.adapter_files import INTERLEAVED_ROPE
from app.training import checkpoints
from app.training.forward import AnswerScorer
from tests.checkpoints import save_adapter, save_decoder
from tests.cli.test_eval_loss import connection_to
from tests.images import models as vision
from tests.tokenizer_cache import tokenizer_cache  # noqa: F401

ROWS = "prompt,expected\n" + "".join(f"Is {n} even?,{('yes', 'no')[n % 2]}\n" for n in range(8))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"))


@pytest.fixture
def train(tmp_path, base, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(ROWS)

    def train(options="", out="out", source=base, file="rows.csv"):
        train_adapter.configure(parser := argparse.ArgumentParser())
        words = [file, "--source", str(source), "--out", out, "--epochs=1", "--device=cpu", *options.split()]
        train_adapter.run(parser.parse_args(words))
        return json.loads((tmp_path / out / "training.json").read_text())

    return train


def evaluated(base, adapter, path):
    """Return what `eval` finds for a base model and an adapter."""
    with LocalClient(base, {"tuned": adapter}, arithmetic="exact", kv_cache_gb=0.01) as local:
        clients = [
            ModelClient(connection_to(local), name, {"max_tokens": 4, "temperature": 0}, 0)
            for name in ("base", "tuned")
        ]
        return summarize(run_examples(clients, read_dataset(path)))


def test_the_held_out_scores_are_those_of_eval(train, base, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(ROWS.replace(",no", ",yes"))
    (test := tmp_path / "test.csv").write_text(
        "prompt,expected\nIs 8 even?,yes\nIs 9 even?,yes\nIs 1 odd?,no\n"
    )
    record = train("--test test.csv --epochs 12 --learning-rate 0.01")
    for step, summary in zip(("0", "12"), evaluated(base, tmp_path / "out", test), strict=True):
        expected = {"loss": summary.loss, "exact_match": summary.exact_match}
        assert record["held_out"][step] == pytest.approx(expected, abs=1e-3)
    assert "trained     66.7%" in capsys.readouterr().out
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "rows.csv", "test.csv"]
    assert "<svg" in (tmp_path / "out/loss.svg").read_text()


def test_a_rows_template_variables_reach_the_trainer_and_eval(train, base, tmp_path):
    template = shutil.copytree(base, tmp_path / "base") / "chat_template.jinja"
    template.write_text("{{ mood }}" + template.read_text())
    row = {"prompt": "Hi", "expected": "Go away"}
    (tmp_path / "plain.jsonl").write_text(json.dumps(row))
    (test := tmp_path / "test.jsonl").write_text(
        json.dumps(row | {"chat_template_kwargs": {"mood": "Cross"}})
    )
    plain, cross = (train(f"--test {name}.jsonl", source=template.parent) for name in ("plain", "test"))
    loss = evaluated(template.parent, tmp_path / "out", test)[0].loss
    assert cross["held_out"]["0"]["loss"] == pytest.approx(loss, abs=1e-3) != plain["held_out"]["0"]["loss"]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "idefics3", "mistral3", "qwen3_vl"])
def test_rows_with_images_get_the_servers_loss(train, tmp_path, family):
    base = vision.save_vision_model(tmp_path / "base", family)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": vision.IDS["<end>"]}))
    for name, sizes in {"rows.jsonl": [(30, 30)], "test.jsonl": [(40, 24), (17, 50)]}.items():
        question = vision.user(*(vision.noise(*size) for size in sizes), "What?")
        (tmp_path / name).write_text(json.dumps({"messages": [question], "expected": "Noise"}))
    record = train("--test test.jsonl --learning-rate 0.01", source=base, file="rows.jsonl")
    before, after = (each.loss for each in evaluated(base, tmp_path / "out", tmp_path / "test.jsonl"))
    assert [each["loss"] for each in record["held_out"].values()] == pytest.approx([before, after], abs=2e-3)
    assert after != pytest.approx(before, abs=0.02)


@pytest.mark.parametrize("how", ["signal", "crash"])
def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch, capsys, how):
    options, backward, steps = "--epochs 2 --batch-size 2 --held-out 25", AnswerScorer.backward, []
    whole = train(options, out="whole")

    def counted(*arguments):
        steps.append(None)
        if how == "signal" and len(steps) == 4:
            signal.raise_signal(signal.SIGTERM)
        if how == "crash" and len(steps) == 5:
            (torn := next(tmp_path.glob(".out.checkpoints/*")) / "checkpoint-9").mkdir()
            (torn / "trainer_state.json").write_text('{"global')
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(AnswerScorer, "backward", counted)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_S", 0 if how == "crash" else 10**6)
    with pytest.raises(KeyboardInterrupt):
        train(options)
    assert not (tmp_path / "out").exists()
    assert train(options) == whole
    assert "Resuming after step 4." in capsys.readouterr().err and len(steps) == 6 + (how == "crash")
    torch.testing.assert_close(*(load_file(f"{out}/adapter_model.safetensors") for out in ("whole", "out")))
    assert not list(tmp_path.glob(".*"))


def test_an_adapter_is_trained_further_in_place_and_keeps_its_template(train, base, tmp_path):
    save_adapter(tmp_path / "theirs", base, r=2)
    (tmp_path / "theirs/chat_template.jinja").write_text(template := "{{ messages | join(' ', 'content') }}")
    first, second = train("--from theirs --held-out 25"), train("--from out --held-out 25")
    assert second["held_out"]["0"] == pytest.approx(first["held_out"]["1"])
    assert second["settings"]["rank"] == 2
    assert (tmp_path / "out/chat_template.jinja").read_text() == template


def test_a_file_that_the_user_added_to_the_output_is_not_lost(train, tmp_path):
    train()
    (tmp_path / "out/chat_template.jinja").write_text("mine")
    with pytest.raises(RoundhouseError, match=r"holds 'chat_template\.jinja'"):
        train()


def test_an_adapter_that_peft_would_misread_is_not_trained_further(train, base, tmp_path):
    config = save_adapter(tmp_path / "converted", base) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {INTERLEAVED_ROPE: True}))
    with pytest.raises(RoundhouseError, match="GGUF adapter cannot be trained further"):
        train("--from converted")


def test_a_later_file_corrects_the_first_and_is_never_held_out(tmp_path):
    (first := tmp_path / "a.csv").write_text(ROWS + "Is 0 even?,yes\nNo answer,\n")
    (later := tmp_path / "b.jsonl").write_text('{"prompt": "Is 1 even?", "answer": "Never"}')
    rows, held_out = read_rows([first, later], None, 86, read_dataset)
    prompts = [{each.chat.messages[0]["content"] for each in part} for part in (rows, held_out)]
    assert (len(prompts[0]), len(prompts[1]), len(rows + held_out)) == (2, 6, 9)
    assert [each.chat.messages[1]["content"] for each in rows if "1" in each.chat.messages[0]["content"]] == [
        "Never"
    ]


def test_a_messages_unknown_key_is_passed_over_as_the_server_does(tmp_path):
    messages = [{"role": "user", "content": "Hi", "source": "web"}, {"role": "assistant", "content": "Yes?"}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    [row], _ = read_rows([path], None, None, read_dataset)
    assert row.chat.messages[0] == {"role": "user", "content": "Hi"}


def test_a_row_that_is_too_long_is_left_out_and_named(train, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(ROWS + "word " * 2100 + ",yes\n")
    assert train()["num_rows"] == 8
    assert "over 2048 tokens: 1, from rows.csv, line 10." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ("", "prompt,notes\nHi,\n", "no answers to learn"),
        ("--test rows.csv", ROWS, "Every row is held out"),
        ("--max-length 5", ROWS, "No row fits in 5 tokens"),
        ("--layers 3", ROWS, "this model has 2"),
        ("--out .", ROWS, "holds 'rows.csv', which is no part of a trained adapter"),
        ("--out rows.csv", ROWS, "cannot be written"),
        ("--from out --rank 4", ROWS, "keeps its shape"),
        ("--push a+b", ROWS, "cannot be a name"),
        ("--no-promote", ROWS, "need --push"),
        ("", f'prompt,image,expected\nHi,"{vision.data_url(vision.noise(2, 2))}",Yes', "line 2 .* text only"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_refused_and_nothing_is_written(train, tmp_path, options, rows, message):
    (tmp_path / "rows.csv").write_text(rows)
    with pytest.raises(RoundhouseError, match=message):
        train(options)
    assert [each.name for each in tmp_path.iterdir()] == ["rows.csv"]
