"""The trainer's loss is that of transformers, and the server computes the same from the saved adapter."""

import pytest
import torch
from safetensors.torch import load_file

from app.errors import LoadError
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.sources import fetch
from app.training import forward
from app.training.model import load_base, with_new_adapter
from app.training.sequences import TrainingSequence
from tests.gguf_families.record import FOLDER, ROWS, file_name
from tests.models.families import FAMILIES, save_family
from tests.models.parity import TOKENS, load, run_together

CPU = torch.device("cpu")
SEQUENCES = [
    TrainingSequence([*range(3, 43), *own], [40 + i for i in learned])
    for own, learned in [([7, 8, 9], [1, 2]), ([9, 5, 6, 4, 3, 2], [1, 4, 5]), ([5, 5], [1])]
]


def adapted(folder):
    torch.manual_seed(0)
    model = with_new_adapter(load_base(folder, CPU), rank=32, num_layers=None)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    return model.eval()


def gradients(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    model = adapted(base := save_family(tmp_path / "base", family))
    expected = 0
    for each in SEQUENCES:
        ids, learned = torch.tensor(each.token_ids), torch.tensor(each.learned)
        logits = model(input_ids=ids[None]).logits[0, learned - 1]
        expected += torch.nn.functional.cross_entropy(logits, ids[learned], reduction="sum") / 6
    expected.backward()
    plain = gradients(model)
    torch.testing.assert_close(forward.AnswerScorer(model).backward(SEQUENCES), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(model), plain, atol=1e-3 * plain.abs().max().item(), rtol=0)

    model.save_pretrained(tmp_path / "adapter")
    decoder = load(base, ReferenceKernels(CPU, torch.float32))
    [served] = run_together(decoder, [load_adapter(tmp_path / "adapter", decoder).lora], [TOKENS])
    torch.testing.assert_close(served, model(torch.tensor([TOKENS])).logits[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("saving", ["micro-batches", "checkpointing"])
def test_saving_memory_changes_no_gradient(tmp_path, monkeypatch, saving):
    model = adapted(save_family(tmp_path, "smollm3")).train()
    forward.AnswerScorer(model).backward(SEQUENCES)
    whole = gradients(model)
    if saving == "checkpointing":
        model.activation_checkpointing_enable({"use_reentrant": False})
    else:
        monkeypatch.setitem(forward.MICRO_BATCH_TOKENS, "cpu", 1)
    forward.AnswerScorer(model).backward(SEQUENCES)
    torch.testing.assert_close(gradients(model), whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["gemma4", "granite 4", "lfm2", "ministral3", "qwen3.5", "smollm3"])
def test_a_gguf_file_is_trained_on_its_own_weights(tmp_path, monkeypatch, family):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path))
    model = load_base(fetch(str(FOLDER / f"{file_name(family)}.gguf")), CPU).eval()
    expected = load_file(FOLDER / "logits.safetensors")[family]
    torch.testing.assert_close(model(torch.tensor([TOKENS])).logits[0, ROWS], expected, atol=1e-3, rtol=0)


def test_quantised_experts_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path))
    with pytest.raises(LoadError, match="Train on the model that it was made from"):
        load_base(fetch(str(FOLDER / "mixtral.gguf")), CPU)
