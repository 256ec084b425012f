"""A GGUF file as a source, against the model that it was written from."""

import shutil
from contextlib import closing

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from app import sources
from app.config import GeneratorConfig
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.interface import Span
from app.messages import TextPrompt
from app.models.checkpoint import checkpoint_fingerprint
from app.models.interface import ModelInput
from app.quantization.gguf_blocks import READER_VERSIONS
from app.sources.gguf.header import GgufHeader
from app.sources.gguf.tokenizer import model_tokenizer
from app.text.loading import TokenizerLoader
from tests.checkpoints import save_adapter, save_weights
from tests.gguf_files import TEMPLATE, VOCABULARY, save_gguf
from tests.models.parity import TOKENS, expected, load
from tests.text.asking import PROMPT, EngineWithAdapters, request, together


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    return sources.cache_folder("gguf")


def save(folder, architecture, **overrides):
    return save_weights(folder, architecture, vocab_size=len(VOCABULARY), pad_token_id=0, **overrides)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    whole_blocks = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    return save(tmp_path_factory.mktemp("llama"), "llama", **whole_blocks)


def assert_same_logits(file, original):
    decoder = load(sources.fetch(str(file)), CpuKernels(2))
    logits = decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], list(range(45))))
    torch.testing.assert_close(torch.from_numpy(logits), expected(original, None), atol=5e-4, rtol=1e-4)


def tokenizer_of(file):
    return TokenizerLoader(sources.fetch(str(file)), len(VOCABULARY)).base


def rope(kind, theta=1e4, **values):
    return {"rope_type": kind, "rope_theta": theta, **values}


GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 12}
SHORT, LONG = [1.0, 1.5, 2.0], [4.0, 8.0, 9.0]
CASES = {  # the original's architecture and config; the file's metadata and further tensors
    "llama": ("llama", {"rope_parameters": rope("linear", factor=4.0)}, {"rope.scale_linear": 4.0}, {}),
    "qwen2": ("qwen2", {"rope_parameters": rope("default", 500.0)}, {"rope.freq_base": 500.0}, {}),
    "qwen3": (
        "qwen3",
        {"head_dim": 20, "rope_parameters": rope("yarn", factor=4.0, original_max_position_embeddings=512)},
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 512,
        },
        {},
    ),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
        {"attention.sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
        {},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"attention.sliding_window": 9, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
        {},
    ),
    "phi3": (
        "phi3",
        {
            "sliding_window": 9,
            "original_max_position_embeddings": 64,
            "rope_parameters": rope(
                "longrope",
                partial_rotary_factor=0.5,
                short_factor=SHORT,
                long_factor=LONG,
                attention_factor=1.25,
            ),
        },
        {
            "attention.sliding_window": 9,
            "rope.dimension_count": 6,
            "rope.scaling.original_context_length": 64,
            "rope.scaling.attn_factor": 1.25,
        },
        {"rope_factors_short.weight": np.array(SHORT), "rope_factors_long.weight": np.array(LONG)},
    ),
    "gpt2": ("gpt2", {}, {}, {}),
}


@pytest.mark.parametrize("architecture", CASES)
def test_each_architecture(tmp_path, architecture):
    model_type, config, metadata, extra = CASES[architecture]
    original = save(tmp_path / "original", model_type, **config)
    assert_same_logits(save_gguf(tmp_path / "m.gguf", original, architecture, metadata, extra), original)


def test_llama_3_keeps_its_rotary_scaling(tmp_path):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    scaling = {"rope_parameters": rope("llama3", 5e5, factor=32.0, **bands), "max_position_embeddings": 16384}
    original = save(tmp_path / "original", "llama", **scaling)
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(original))
    extra = {"rope_freqs.weight": (5e5 ** -(torch.arange(6) / 6) / frequencies).numpy()}
    assert_same_logits(
        save_gguf(tmp_path / "m.gguf", original, "llama", {"rope.freq_base": 5e5}, extra), original
    )


def test_the_tokenizer_template_and_end_tokens_come_from_the_file(tmp_path, llama):
    folder = sources.fetch(str(save_gguf(tmp_path / "m.gguf", llama, "llama")))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    assert tokenizer.backend_tokenizer.encode("hi!<|im_end|>").tokens == ["<s>", "hi", "!", "<|im_end|>"]
    assert tokenizer.chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [1, 2]


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_control_tokens_that_are_not_ascii_keep_their_ids(tmp_path, architecture):
    control = ["<\uff5cbegin\u2581of\uff5c>", "<\uff5cend\u2581of\uff5c>", "<\uff5cUser\uff5c>"]
    file = save_gguf(tmp_path / "m.gguf", save(tmp_path / "m", architecture), architecture, control=control)
    tokenizer, hi = tokenizer_of(file), VOCABULARY.index("hi")

    assert tokenizer.encode(TextPrompt(f"{control[2]}hi{control[1]}")) == [0, 2, hi, 1]
    assert tokenizer.vocabulary.decode([2, hi]) == f"{control[2]}hi"
    assert tokenizer.eos_tokens == {1}
    assert tokenizer.vocabulary.backend.get_vocab_size() == len(VOCABULARY)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_quantised_file_serves_an_adapter_of_the_original(tmp_path, llama, quantization):
    source = str(save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True))
    folder, adapter = sources.fetch(source), save_adapter(tmp_path / "a", llama)
    config = GeneratorConfig(source=source, quantization=quantization)
    with closing(EngineWithAdapters(config, folder, {"a": adapter}, threads=2)) as generator:
        answers = together(
            generator, [request(name, max_tokens=8, ignore_eos=True) for name in ("base", "a")]
        )

    assert {tensor.ndim for tensor in load_file(folder / "model.safetensors").values()} == {1}
    assert answers[0].tokens != answers[1].tokens
    for answer, lora in zip(answers, [None, adapter], strict=True):
        logits = expected(llama, lora, PROMPT + answer.tokens[:-1])[-8:]
        shortfall = logits.amax(dim=1) - logits[range(8), answer.tokens]
        assert shortfall.max() < 0.3  # rounding may only decide a near-tie


def test_a_file_is_unpacked_once_for_its_content_and_the_same_anywhere(tmp_path, llama, monkeypatch):
    file = save_gguf(tmp_path / "m.gguf", llama, "llama")
    copy = str(shutil.copy(file, tmp_path / "copy.gguf"))
    folder = sources.fetch(str(file))
    written = (folder / "model.safetensors").stat().st_mtime_ns

    assert sources.fetch(copy) == folder
    assert (folder / "model.safetensors").stat().st_mtime_ns == written
    assert sources.fetch(str(save_gguf(file, llama, "llama", quantised=True))) != folder
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "another-machine"))
    assert sources.fingerprint(sources.fetch(copy).iterdir()) == sources.fingerprint(folder.iterdir())


def test_only_the_named_file_is_taken_from_the_hub(tmp_path, llama, monkeypatch):
    hub = {("org/repo", "q8/m.gguf", "abc"): save_gguf(tmp_path / "blob", llama, "llama")}
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo, file, revision: hub[repo, file, revision]
    )
    assert (sources.fetch("org/repo:q8/m.gguf", "abc") / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("architecture", "metadata", "extra", "cause"),
    [
        ("minicpm", {}, {}, "'minicpm' is not one of llama"),
        ("llama", {"expert_count": 8}, {}, "lacks llama.expert_used_count"),
        ("llama", {"rope.scaling.type": "longrope"}, {}, "rotary scaling 'longrope'"),
        ("llama", {"/prism.hadamard.version": 1}, {}, "prism.hadamard.version, and rotated"),
        ("llama", {"/general.sampling.mirostat": 2}, {}, "mirostat asks for a sampler"),
        ("llama", {"/tokenizer.ggml.metaspace.prepend_scheme": "first"}, {}, "prepend_scheme is not"),
        ("llama", {"attention.causal": False}, {}, "llama.attention.causal = False is not"),
        ("llama", {"rope.dimension_count": 8}, {}, "llama.rope.dimension_count = 8 is not"),
        ("llama", {"rope.scaling.attn_factor": 1.5}, {}, "attn_factor = 1.5 is not"),
        ("llama", {"num_loops": 2}, {}, "llama.num_loops = 2 is not"),
        ("llama", {}, {"rope_freqs.weight": np.arange(1, 9)}, "not scaled as Llama 3"),
        ("llama", {}, {"blk.0.attn_sinks.weight": np.ones(4)}, "1 of its tensors would go unused"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "lacks the tensor model.layers.1.mlp.up_proj"),
    ],
)
def test_a_file_that_would_not_be_exact_is_refused(
    tmp_path, llama, cache, architecture, metadata, extra, cause
):
    file = save_gguf(tmp_path / "m.gguf", llama, architecture, metadata, extra)
    with pytest.raises(LoadError, match=cause):
        sources.fetch(str(file))
    assert not list(cache.iterdir())


def test_metadata_that_changes_nothing_is_accepted(tmp_path, llama):
    neutral = {"attention.causal": True, "rope.dimension_count": 16, "attention.value_length": 16}
    neutral |= {"vocab_size": len(VOCABULARY), "expert_count": 0, "rope.scaling.finetuned": False}
    remarks = {
        "/quantize.imatrix.file": "x.dat",
        "/someone.quantized_at": "today",
        "/general.name": "rotation",
    }
    assert_same_logits(save_gguf(tmp_path / "m.gguf", llama, "llama", neutral | remarks), llama)


@pytest.mark.parametrize("end", [0, 100, -100])
def test_a_half_copied_file_is_refused(tmp_path, llama, cache, end):
    file = save_gguf(tmp_path / "m.gguf", llama, "llama")
    file.write_bytes(file.read_bytes()[:end])
    with pytest.raises(LoadError, match=r"Cannot unpack .*m\.gguf"):
        sources.fetch(str(file))
    assert not list(cache.iterdir())


def test_text_is_split_as_the_file_says_or_the_file_is_refused(tmp_path, llama):
    def pieces(pre):
        file = save_gguf(tmp_path / f"{pre}.gguf", llama, "llama", pre=pre)
        splitter = tokenizer_of(file).vocabulary.backend.pre_tokenizer
        return [piece for piece, _ in splitter.pre_tokenize_str("in 1234")]

    assert pieces("gpt-2") == ["in", "Ġ1234"]
    assert pieces("llama-bpe") == ["in", "Ġ", "123", "4"]
    assert pieces("smollm") == ["in", "Ġ", "1", "2", "3", "4"]
    with pytest.raises(LoadError, match="pre-tokenizer 'novel' is unknown"):
        pieces("novel")


def test_sentencepiece_puts_a_space_before_each_stretch_of_text(tmp_path, llama):
    """The expected pieces follow llama.cpp's rules, in which Phi-3's markers swallow white space."""
    pieces = ["<unk>", "<s>", "</s>", "<|user|>", "\u2581", "h", "i", "hi", "\u2581hi", "\n"]

    def tokenize(architecture, text, step=1):
        writer = gguf.GGUFWriter(path := tmp_path / f"{architecture}.gguf", architecture)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_scores([-float(step * index) for index in range(len(pieces))])
        writer.add_token_types([2, 3, 3, 3] + [1] * 6)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        backend = model_tokenizer(GgufHeader(path)).backend_tokenizer
        return [pieces[token] for token in backend.encode(text, add_special_tokens=False).ids]

    assert tokenize("llama", " hi") == ["\u2581", "\u2581hi"]
    assert tokenize("llama", "hi", step=0) == ["\u2581hi"]
    assert tokenize("phi3", "<|user|>\nhi") == ["<|user|>", "\u2581hi"]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_a_quantised_file_gives_the_logits_of_its_dequantised_weights(tmp_path, architecture):
    model_type, config, metadata, _ = CASES[architecture]
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    original = save(tmp_path / "original", model_type, **config | shape | {"query_pre_attn_scalar": 16})
    file = save_gguf(tmp_path / "m.gguf", original, architecture, metadata, quantised=True)

    weights, q8 = load_file(original / "model.safetensors"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in weights.items():
        if weight.ndim == 2:
            rows = weight.T if ".c_" in name else weight
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), q8), q8)))
    save_file(weights, original / "model.safetensors", {"format": "pt"})
    assert_same_logits(file, original)


def test_a_split_model_is_named_by_any_of_its_parts(tmp_path, llama):
    save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True, split_max_tensors=8)
    whole, parts = (
        save_gguf(tmp_path / "whole.gguf", llama, "llama", quantised=True),
        sorted(tmp_path.glob("m-*")),
    )
    decoders = [load(sources.fetch(str(file)), CpuKernels(1)) for file in (whole, parts[0], parts[2])]
    logits = [
        decoder.forward(ModelInput(TOKENS, [Span(0, 45, range(3))], [44])).tolist() for decoder in decoders
    ]
    assert logits[0] == logits[1] == logits[2]

    parts[1].unlink()
    with pytest.raises(LoadError, match=r"no file .*m-00002-of-00003\.gguf"):
        sources.fetch(str(parts[0]))


def test_a_quantised_file_may_move_or_change(tmp_path, llama):
    file = save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True)
    fingerprint = checkpoint_fingerprint(sources.fetch(str(file)))
    moved = file.rename(tmp_path / "moved.gguf")
    save_gguf(file, llama, "llama", extra={"output.weight": np.ones((300, 64))}, quantised=True)

    assert checkpoint_fingerprint(sources.fetch(str(moved))) == fingerprint
    assert checkpoint_fingerprint(sources.fetch(str(file))) != fingerprint


def test_a_type_that_is_read_anew_changes_the_fingerprint_and_is_packed_again(tmp_path, llama, monkeypatch):
    folder = sources.fetch(str(save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True)))

    def identities():
        load(folder, CpuKernels(1))
        return checkpoint_fingerprint(folder), len(list(sources.cache_folder("weights").iterdir()))

    before = identities()
    monkeypatch.setitem(READER_VERSIONS, "Q4_0", 2)  # which the file lacks
    assert identities() == before
    monkeypatch.setitem(READER_VERSIONS, "Q8_0", 2)
    assert all(new != old for new, old in zip(identities(), before, strict=True))


@pytest.mark.parametrize(
    ("control", "ends"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], [1, 2]),
        (["<s>", "<turn|>", "<|tool_response>"], [1, 2]),
        (["<|end|>", "</s>", "<s>"], [0, 1]),
    ],
    ids=["gpt-oss", "Gemma 4", "Phi-3"],
)
def test_a_turn_ends_at_its_familys_tokens(tmp_path, llama, control, ends):
    file = save_gguf(tmp_path / "m.gguf", llama, "llama", control=control)
    assert sorted(tokenizer_of(file).eos_tokens) == ends
