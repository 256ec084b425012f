"""An adapter that we would not compute as PEFT does is a LoadError, with the reason."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.lora.loading import load_adapter
from tests.checkpoints import save_adapter, save_weights
from tests.models.parity import edit_json, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG, WEIGHTS, PICKLED_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
EMBEDDING, HEAD = "base_model.model.model.embed_tokens", "base_model.model.lm_head"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_weights(folder, vocab_size=301, attention_bias=True, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def decoder(base):
    return load(base, CpuKernels(1))


@pytest.fixture(scope="module")
def valid(tmp_path_factory, base):
    return save_adapter(tmp_path_factory.mktemp("valid"), base, target_modules=["q_proj", "v_proj"])


@pytest.fixture
def folder(tmp_path, valid):
    return shutil.copytree(valid, tmp_path / "adapter")


def assert_refused(folder, decoder, cause):
    with pytest.raises(LoadError, match=cause):
        load_adapter(folder, decoder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"init_lora_weights": kind}, kind) for kind in ("pissa_niter_4", "corda", "loftq", "lora_ga")),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["k_proj.weight"]}, "lacks the tensor.*k_proj"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"bias": "some"}, "bias"),
        ({"invented_next_year": True, "peft_version": "9.0.0"}, "invented_next_year.*PEFT 9.0.0"),
        ({"target_modules": None}, "no `target_modules`"),
        ({"target_modules": ["c_attn"]}, "targets no layer"),
        ({"target_modules": ["q_proj"]}, "unused.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks the tensor.*k_proj"),
        ({"target_modules": ["q_proj", "v_proj", "embed_tokens"]}, "lacks the tensor.*lora_embedding_A"),
        ({"use_dora": True}, "lacks the tensor.*lora_magnitude_vector"),
        ({"bias": "lora_only"}, "lacks the tensor.*q_proj.bias"),
        ({"lora_bias": True}, "lacks the tensor.*lora_B.bias"),
        ({"modules_to_save": ["lm_head"]}, "lacks the tensor lm_head.weight"),
        ({"modules_to_save": ["norm"]}, "lacks the tensor model.norm.weight"),
        ({"trainable_token_indices": [5]}, "lacks the tensor.*trainable_tokens_delta"),
        ({"trainable_token_indices": [5, 5]}, "not distinct token ids"),
        ({"trainable_token_indices": [-1]}, "not distinct token ids"),
        ({"trainable_token_indices": {"k_proj": [1]}}, "no token embedding or head"),
        ({"r": 4}, r"shape \[8, 72\], not \[4, 72\]"),
        ({"r": 0}, "wrong `r`.*greater than 0"),
        ({"lora_alpha": "big"}, "wrong `lora_alpha`.*valid number"),
        ({"target_modules": "(q_proj"}, "Cannot load.*unterminated"),
    ],
)
def test_by_its_config(folder, decoder, changes, cause):
    edit_json(folder / CONFIG, **changes)
    assert_refused(folder, decoder, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model.model.decoder.q.lora_A.weight": torch.ones(8, 72)}, "unused: decoder.q"),
        ({"model.norm.weight": torch.ones(72)}, "unused: model.norm"),
        ({f"{Q_PROJ}.base_layer.weight": torch.ones(72, 72)}, "unused.*q_proj.weight"),
        ({f"{Q_PROJ}.bias": torch.ones(72), f"{Q_PROJ}.base_layer.bias": torch.ones(72)}, "two tensors"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 72, dtype=torch.int8)}, "torch.int8"),
        ({f"{EMBEDDING}.weight": torch.ones(301, 64)}, r"shape \[301, 64\], not \[301, 72\]"),
        ({f"{EMBEDDING}.weight": torch.ones(0, 72)}, "has 0 tokens"),
        ({f"{EMBEDDING}.weight": torch.ones(305, 72), f"{HEAD}.weight": torch.ones(301, 72)}, "not .305"),
        ({f"{EMBEDDING}.weight": torch.ones(301, 72), f"{HEAD}.weight": torch.zeros(301, 72)}, "ties them"),
    ],
)
def test_by_its_tensors(folder, decoder, changes, cause):
    save_file(load_file(folder / WEIGHTS) | changes, folder / WEIGHTS)
    assert_refused(folder, decoder, cause)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [304]}]
)
def test_added_tokens_whose_rows_were_not_saved(tmp_path, base, decoder, options):
    save_adapter(tmp_path, base, vocab_size=305, saving={"save_embedding_layers": False}, **options)
    assert_refused(tmp_path, decoder, "305 tokens and the base 301, but it lacks the new rows")


def test_a_module_whose_output_cannot_be_told_apart_by_token(tmp_path):
    base = save_weights(
        tmp_path / "base",
        "mixtral",
        vocab_size=301,
        num_local_experts=2,
        intermediate_size=8,
        hidden_act="gelu",
    )
    save_adapter(tmp_path / "a", base, target_modules=["q_proj"], modules_to_save=["gate"])
    assert_refused(tmp_path / "a", load(base, CpuKernels(1)), "changes .*gate.weight, which all rows")


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, PICKLED_WEIGHTS])
def test_a_half_copied_folder(folder, decoder, name):
    if name == PICKLED_WEIGHTS:
        torch.save(load_file(folder / WEIGHTS), folder / name)
        (folder / WEIGHTS).unlink()
    whole = (folder / name).read_bytes()
    for length in (0, 5, len(whole) // 2, len(whole) - 30):
        (folder / name).write_bytes(whole[:length])
        assert_refused(folder, decoder, f"Cannot read.*{name}")
    (folder / name).unlink()
    assert_refused(folder, decoder, name)
    (folder / name).write_bytes(whole)
    assert load_adapter(folder, decoder).vocab_size == 301


def test_a_pickle_with_code_is_not_run(folder, decoder):
    class Code:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    (folder / WEIGHTS).unlink()
    torch.save({"weight": Code()}, folder / PICKLED_WEIGHTS)
    assert_refused(folder, decoder, "no pickle of tensors alone")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "content", [[torch.ones(1)], {"step": 3}, {f"{EMBEDDING}.weight": torch.ones(1).expand(10**6, 72)}]
)
def test_a_pickle_of_something_else(folder, decoder, content):
    (folder / WEIGHTS).unlink()
    torch.save(content, folder / PICKLED_WEIGHTS)
    assert_refused(folder, decoder, "no dictionary of dense tensors")
