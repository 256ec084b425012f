"""Makes the files in this folder: small random models as llama.cpp's own converter writes them in Q8_0.

Run `python -m tests.gguf_families.record LLAMA_CPP_SOURCE`. The weights need no rounding, so each file must
give the logits that transformers gave for its source, which are saved in `logits.safetensors`.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Tokenizer

from tests.gguf_files import VOCABULARY
from tests.models import deepseek_v4
from tests.models.families import FAMILIES, YARN, save_family
from tests.models.parity import expected

FOLDER = Path(__file__).parent
ROWS = [0, 19, 44]  # of the logits that are kept
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {"linear_value_head_dim": 32, "linear_key_head_dim": 8, "head_dim": 16}
SHARED = EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 32}
GRANITE = {"num_local_experts": 3, "shared_intermediate_size": 32}
# How each differs from its family's usual test model. GGUF cannot state every setting.
MODELS = {
    "smollm3": {},
    "ministral3": {
        "rope_parameters": FAMILIES["ministral3"][1]["rope_parameters"]
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mixtral": {"num_local_experts": 3, "sliding_window": None},
    "gemma4": {"hidden_size_per_layer_input": 8},
    "gemma4 with experts": EXPERTS,
    "granite with experts": {"num_local_experts": 3},
    "granite 4": GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granite with mamba": GRANITE | {"mamba_d_head": 8},
    "qwen3 with experts": EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3-next": SHARED,
    "qwen3.5": DELTA_NET,
    "qwen3.5 with experts": SHARED,
    "gpt-oss": {"num_local_experts": 3, "glu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "deepseek": {
        "num_key_value_heads": 4,
        "head_dim": 6,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
    },
    "lfm2": {"conv_bias": False, "block_auto_adjust_ff_dim": False},
    "lfm2 with experts": EXPERTS | {"conv_bias": False},
}


def file_name(family):
    return family.replace(" ", "-")


def make_exact_in_q8_0(path):
    """Round to multiples of a power of two, with the largest one in every 32 of a row and of a column."""
    tensors = load_file(path)
    for tensor in (each for name, each in tensors.items() if each.ndim > 1 and not name.endswith("bias")):
        tensor.copy_((tensor * 256).round().clamp(-127, 127) / 256)
        rows, columns = tensor.shape[-2:]
        tensor[..., (torch.arange(rows)[:, None] + torch.arange(columns)) % 32 == 0] = 127 / 256
    save_file(tensors, path, {"format": "pt"})


def save_tokenizer(folder):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    GPT2Tokenizer(
        vocabulary, [("h", "i")], unk_token=None, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def record_deepseek_v4(base):
    """The converter reads only the publisher's layout, and writes the MTP layer to a file of its own."""
    deepseek_v4.save_published(base, deepseek_v4.SMALLEST, fp8=False)
    save_tokenizer(base)
    convert(base, FOLDER / "deepseek-v4.gguf", pre="joyai-llm")
    convert(base, FOLDER / "deepseek-v4-mtp.gguf", pre="joyai-llm", mtp_only=True)
    return deepseek_v4.expected_with_mtp(base, deepseek_v4.LONG_TOKENS)[:, deepseek_v4.LONG_ROWS]


def record(family, scratch):
    base = save_family(scratch / "base", family, **SMALL | MODELS[family])
    make_exact_in_q8_0(base / "model.safetensors")
    save_tokenizer(base)
    logits = expected(base, None)[ROWS]

    config = json.loads((base / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":  # as IBM's checkpoints name them
        config["layer_types"] = [
            {"full_attention": "attention"}.get(each, "mamba") for each in config["layer_types"]
        ]
    (base / "config.json").write_text(json.dumps(config))
    convert(base, FOLDER / f"{file_name(family)}.gguf")
    return logits


def convert(base, path, pre="gpt-2", mtp_only=False):
    import gguf
    from conversion import get_model_class
    from conversion.base import TextModel

    architecture = json.loads((base / "config.json").read_text())["architectures"][0]
    converter = get_model_class(architecture)
    converter.no_mtp, converter.mtp_only = not mtp_only, mtp_only
    converter.set_vocab = TextModel._set_vocab_gpt2
    TextModel.get_vocab_base_pre = lambda *_: pre  # it knows real vocabularies by their hashes
    converter(base, gguf.LlamaFileType.MOSTLY_Q8_0, path, model_name="random").write()


def main(source):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # the converter needs its own version
    sys.path[:0] = [source, f"{source}/gguf-py"]
    logits = {}
    for family in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            logits[family] = record(family, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        logits["deepseek v4"] = record_deepseek_v4(Path(scratch))
    save_file(logits, FOLDER / "logits.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
