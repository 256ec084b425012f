"""Each feature of PEFT against PEFT's own logits, in a batch with the base and with a plain adapter."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME as WEIGHTS
from safetensors.torch import load_file, save_file

from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.kernels.reference import ReferenceKernels
from app.lora.loading import load_adapter
from app.models.interface import ModelInput
from app.quantization.quantizers import INT8, round_to_nearest
from tests.checkpoints import save_adapter, save_weights
from tests.models.parity import TOKENS, assert_parity, expected, load, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

VOCABULARY = 301
BASES = {
    # The native decoder
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"dtype": torch.bfloat16},
    "gemma3_text": {"sliding_window": 9},  # tied, with a scaled embedding and norms on each head
    # The transformers fallback
    "gemma2": {"sliding_window": 9},  # tied, with a scaled embedding
    "phi": {},  # a head with a bias
    "gpt2": {"max_position_embeddings": 64},  # tied, with transposed weights and learnt positions
}
TABLES = ["embed_tokens", "lm_head"]
TIE = {"ensure_weight_tying": True}
GROWN = {"vocab_size": 310}
BARE = {"saving": {"save_embedding_layers": False}}

# The options of an adapter, and the bases to try it on.
FEATURES = {
    "dora": ({"use_dora": True, "lora_alpha": 16}, "llama gpt2"),
    "dora on the tables": ({"use_dora": True, "target_modules": TABLES, **GROWN}, "llama gemma3_text gemma2"),
    "patterns": ({"rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"1\.mlp\.fc1": 20}}, "phi"),
    "some layers": ({"target_modules": ["q_proj", "fc2"], "layers_to_transform": [1]}, "phi"),
    "regex": ({"target_modules": r".*0\.mlp\..*_proj|lm_head"}, "llama"),
    "all biases": ({"bias": "all", "target_modules": ["k_proj", "o_proj", "fc1"]}, "llama phi"),
    "targets' biases": ({"bias": "lora_only", "use_dora": True}, "gpt2"),
    "lora_bias": ({"lora_bias": True, "lora_alpha": 3, "target_modules": ["v_proj", "lm_head"]}, "qwen3 phi"),
    "lora on the tables": ({"target_modules": ["q_proj", *TABLES]}, "qwen3 gemma3_text"),
    "lora on the embedding": ({"target_modules": ["embed_tokens", "wte"], **BARE}, "gpt2"),
    "tied lora": ({"target_modules": ["embed_tokens"], **TIE}, "llama"),
    "saved tables": ({"modules_to_save": TABLES}, "llama phi"),
    "saved head": ({"modules_to_save": ["lm_head"], **GROWN}, "gpt2"),
    "saved embedding": ({"modules_to_save": ["embed_tokens"], **GROWN}, "llama"),
    "tied saved tables": ({"modules_to_save": ["lm_head"], **TIE}, "llama gpt2"),
    "saved norms": ({"modules_to_save": ["norm", "input_layernorm", "k_norm"]}, "qwen3 gemma3_text gemma2"),
    "saved positions": ({"modules_to_save": ["wpe", "ln_f"]}, "gpt2"),
    "saved layers": ({"modules_to_save": ["up_proj", "down_proj", "c_proj"], "bias": "all"}, "llama gpt2"),
    "saved block": ({"modules_to_save": ["self_attn"], "target_modules": ["up_proj"]}, "qwen3"),
    "added tokens": (GROWN, "llama phi"),
    "added tokens under lora": ({"target_modules": ["embed_tokens"], **GROWN}, "llama"),
    "fewer tokens": ({"vocab_size": 290, "target_modules": TABLES}, "qwen3"),
    "trained tokens": (
        {"trainable_token_indices": [309, TOKENS[3], 302], **GROWN},
        "qwen3 gemma3_text",
    ),
    "trained tokens alone": (
        {"trainable_token_indices": [302, 301], "vocab_size": 303, **BARE},
        "llama gpt2",
    ),
    "trained tokens by table": (
        {"trainable_token_indices": {"embed_tokens": TOKENS[:2], "lm_head": [7]}},
        "llama phi",
    ),
    "trained tokens under lora": (
        {"trainable_token_indices": TOKENS[:2], "target_modules": ["lm_head"]},
        "llama",
    ),
    "a pickle": ({"saving": {"safe_serialization": False}, "modules_to_save": ["norm"]}, "llama"),
}


class Base:
    def __init__(self, folder, architecture):
        self.folder = save_weights(
            folder / "base", architecture, vocab_size=VOCABULARY, pad_token_id=0, **BASES[architecture]
        )
        every = CpuKernels(1), ReferenceKernels(torch.device("cpu"), torch.float32)
        self.decoders = [load(self.folder, kernels) for kernels in every]
        plain = save_adapter(folder / "plain", self.folder, seed=1)
        self.plain = {decoder: load_adapter(plain, decoder).lora for decoder in self.decoders}
        self.undisturbed = {
            decoder: run_together(decoder, [None, None, lora], [TOKENS] * 3)[::2]
            for decoder, lora in self.plain.items()
        }

    def adapter(self, folder, **options):
        return load_adapter(save_adapter(folder, self.folder, **options), self.decoders[0])


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda architecture: Base(tmp_path_factory.mktemp(architecture), architecture))


@pytest.mark.parametrize(
    ("feature", "architecture"),
    [(feature, name) for feature, (_, names) in FEATURES.items() for name in names.split()],
)
def test_a_feature_equals_peft_and_leaves_its_neighbours_alone(tmp_path, bases, feature, architecture):
    base, options = bases(architecture), FEATURES[feature][0]
    save_adapter(tmp_path, base.folder, **options)
    size = options.get("vocab_size", VOCABULARY)
    text = [size - 1 if place % 11 == 0 else token % size for place, token in enumerate(TOKENS)]
    exact = expected(base.folder, tmp_path, text, size)

    for decoder, plain in base.plain.items():
        adapter = load_adapter(tmp_path, decoder)
        ours = run_together(decoder, [None, adapter.lora, plain], [TOKENS, text, TOKENS])
        assert (adapter.vocab_size, ours.shape[-1]) == (size, max(size, VOCABULARY))
        torch.testing.assert_close(ours[1, :, :size], exact, atol=5e-4, rtol=1e-4)
        assert torch.equal(ours[::2, :, :VOCABULARY], base.undisturbed[decoder])


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gemma2"])
def test_several_such_adapters_with_only_some_rows_wanted(tmp_path, bases, architecture):
    base, saved = bases(architecture), {"modules_to_save": [*TABLES, "q_norm", "norm"], "use_dora": True}
    sizes = {tmp_path / "a": 305, tmp_path / "b": 310}
    a, b = (base.adapter(folder, seed=size, vocab_size=size, **saved).lora for folder, size in sizes.items())
    spans = [Span(0, 10, [block], lora) for block, lora in enumerate([a, a, None, b, a])]

    assert base.decoders[0].forward(ModelInput(TOKENS[:10] * 5, spans, [])).shape == (0, 310)
    logits = torch.from_numpy(base.decoders[0].forward(ModelInput(TOKENS[:10] * 5, spans, [19, 29, 39])))
    for ours, (folder, size) in zip(logits[::2], sizes.items(), strict=True):
        exact = expected(base.folder, folder, TOKENS[:10], size)[-1]
        torch.testing.assert_close(ours[:size], exact, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "phi"])
def test_dora_on_an_int8_base_equals_peft_on_the_rounded_weights(tmp_path, bases, architecture):
    base = bases(architecture).folder
    adapter = save_adapter(tmp_path / "a", base, use_dora=True, target_modules=["v_proj", *TABLES], **BARE)
    rounded = shutil.copytree(base, tmp_path / "rounded")
    tensors = load_file(base / "model.safetensors")
    for matrix in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        matrix.copy_(round_to_nearest(matrix, INT8).dequantize())
    save_file(tensors, rounded / "model.safetensors")

    decoder = load(base, CpuKernels(1), "int8")
    ours = run_together(decoder, [None, load_adapter(adapter, decoder).lora], [TOKENS] * 2)
    torch.testing.assert_close(ours[1], expected(rounded, adapter), atol=5e-4, rtol=1e-4)


def test_saved_tables_that_differ_from_the_base_are_used(tmp_path, bases, kernels):
    base = bases("qwen3").folder
    tensors = load_file(save_adapter(tmp_path, base, target_modules=TABLES) / WEIGHTS)
    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"base_model.model.{name}.base_layer.weight"][TOKENS[:5]] += 1
    save_file(tensors, tmp_path / WEIGHTS)
    assert_parity(base, [tmp_path], kernels)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_what_equals_the_base_takes_no_memory(tmp_path, bases, quantization):
    base = bases("llama").folder
    decoder, table = load(base, CpuKernels(1), quantization), VOCABULARY * 72 * 4

    def nbytes(name, **options):
        return load_adapter(save_adapter(tmp_path / name, base, **options), decoder).nbytes

    assert nbytes("with", target_modules=TABLES) == nbytes("without", target_modules=TABLES, **BARE) < table
    plain = nbytes("plain")
    assert plain >= sum(tensor.nbytes for tensor in load_file(tmp_path / "plain" / WEIGHTS).values())
    assert 0 < nbytes("grown", **GROWN) - plain < table / 5
    assert table <= nbytes("tied", modules_to_save=TABLES, **TIE) - plain < 1.2 * table


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gemma2"])
def test_nan_stays_in_its_adapters_rows(tmp_path, bases, architecture):
    base = bases(architecture)
    save_adapter(tmp_path, base.folder, use_dora=True, modules_to_save=[*TABLES, "norm", "q_norm", "o_proj"])
    save_file({name: t * torch.nan for name, t in load_file(tmp_path / WEIGHTS).items()}, tmp_path / WEIGHTS)
    for decoder, plain in base.plain.items():
        ours = run_together(decoder, [None, load_adapter(tmp_path, decoder).lora, plain], [TOKENS] * 3)
        assert ours[1].isnan().all()
        assert torch.equal(ours[::2], base.undisturbed[decoder])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_loading_beside_running_steps_and_then_losing_the_file(tmp_path, bases, architecture):
    base = bases(architecture)
    decoder = base.decoders[0]
    first = base.adapter(tmp_path, use_dora=True, modules_to_save=["lm_head", "norm"])
    before = run_together(decoder, [first.lora], [TOKENS])
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: [load_adapter(tmp_path, decoder) for _ in range(3)])
        while not loading.done():
            assert torch.equal(run_together(decoder, [first.lora], [TOKENS]), before)
    (tmp_path / WEIGHTS).write_bytes(b"")
    for adapter in loading.result():
        assert torch.equal(run_together(decoder, [adapter.lora], [TOKENS]), before)


def test_half_precision_stays_close(tmp_path, bases):
    base = bases("qwen3").folder
    save_adapter(tmp_path, base, use_dora=True, modules_to_save=["lm_head", "q_norm"], **GROWN)
    decoder = load(base, ReferenceKernels(torch.device("cpu"), torch.float16))
    ours = run_together(decoder, [load_adapter(tmp_path, decoder).lora], [TOKENS])[0]
    exact = expected(base, tmp_path, vocab_size=310)
    assert (ours - exact).norm() < 0.02 * exact.norm()


def test_safetensors_win_over_a_pickle(tmp_path, bases):
    base = bases("llama").folder
    save_adapter(tmp_path, base, seed=1, saving={"safe_serialization": False})
    assert_parity(base, [save_adapter(tmp_path, base, seed=2)], CpuKernels(1))
