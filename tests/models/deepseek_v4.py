"""Checkpoints of DeepSeek-V4 in its publisher's layout, and what transformers computes from them."""

import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from app.kernels.interface import NO_STATE, Span
from app.models.interface import LoadOptions, ModelInput
from app.models.layers.batch import ForwardBatch
from app.models.registry import load_decoder

FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "max_position_embeddings": 2**20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
}
SMALL = FLASH | {
    "vocab_size": 301,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "compress_ratios": [0, 4, 128, 0],
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 20,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
SMALLEST = SMALL | dict.fromkeys(["hidden_size", "q_lora_rank", "moe_intermediate_size"], 32)
SMALLEST |= {"head_dim": 16, "index_head_dim": 8, "qk_rope_head_dim": 8, "o_lora_rank": 16}
# They fill two groups of 128, pass the window, and give the indexer more entries than it may choose.
LONG_TOKENS = torch.randint(300, (300,), generator=torch.Generator().manual_seed(0)).tolist()
LONG_ROWS = [0, 127, 200, 298]


def published_tensors(config):
    """The shape and type of each tensor, by its name in the publisher's index."""
    hidden, dim, heads, rank = (
        config[key] for key in ("hidden_size", "head_dim", "num_attention_heads", "q_lora_rank")
    )
    streams, inner, experts = config["hc_mult"], config["moe_intermediate_size"], config["n_routed_experts"]
    tensors = {}

    def plain(name, *shape, dtype=torch.bfloat16):
        tensors[name] = shape, dtype

    def fp8(name, outputs, inputs):
        plain(f"{name}.weight", outputs, inputs, dtype=torch.float8_e4m3fn)
        plain(f"{name}.scale", -(-outputs // 128), -(-inputs // 128), dtype=torch.float8_e8m0fnu)

    def fp4(name, outputs, inputs):
        plain(f"{name}.weight", outputs, inputs // 2, dtype=torch.int8)
        plain(f"{name}.scale", outputs, inputs // 32, dtype=torch.float8_e8m0fnu)

    def gates(name, count, num_scales):
        for part, shape in {
            "fn": (count, streams * hidden),
            "base": (count,),
            "scale": (num_scales,),
        }.items():
            plain(f"{name}_{part}", *shape, dtype=torch.float32)

    def compressor(name, dim, ratio):
        width = dim * (2 if ratio == 4 else 1)
        plain(f"{name}.ape", ratio, width, dtype=torch.float32)
        plain(f"{name}.norm.weight", dim)
        plain(f"{name}.wkv.weight", width, hidden)
        plain(f"{name}.wgate.weight", width, hidden)

    def mlp(name, linear):
        linear(f"{name}.w1", inner, hidden)
        linear(f"{name}.w2", hidden, inner)
        linear(f"{name}.w3", inner, hidden)

    for index, ratio in enumerate(config["compress_ratios"]):
        layer = f"layers.{index}" if index < config["num_hidden_layers"] else "mtp.0"
        for part in ("attn", "ffn"):
            gates(f"{layer}.hc_{part}", (2 + streams) * streams, 3)
            plain(f"{layer}.{part}_norm.weight", hidden)
        plain(f"{layer}.attn.attn_sink", heads, dtype=torch.float32)
        plain(f"{layer}.attn.q_norm.weight", rank)
        plain(f"{layer}.attn.kv_norm.weight", dim)
        fp8(f"{layer}.attn.wq_a", rank, hidden)
        fp8(f"{layer}.attn.wq_b", heads * dim, rank)
        fp8(f"{layer}.attn.wkv", dim, hidden)
        fp8(
            f"{layer}.attn.wo_a",
            config["o_groups"] * config["o_lora_rank"],
            heads * dim // config["o_groups"],
        )
        fp8(f"{layer}.attn.wo_b", hidden, config["o_groups"] * config["o_lora_rank"])
        if ratio:
            compressor(f"{layer}.attn.compressor", dim, ratio)
        if ratio == 4:
            compressor(f"{layer}.attn.indexer.compressor", config["index_head_dim"], ratio)
            fp8(f"{layer}.attn.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
            plain(f"{layer}.attn.indexer.weights_proj.weight", config["index_n_heads"], hidden)
        plain(f"{layer}.ffn.gate.weight", experts, hidden)
        if index < config["num_hash_layers"]:
            plain(
                f"{layer}.ffn.gate.tid2eid",
                config["vocab_size"],
                config["num_experts_per_tok"],
                dtype=torch.long,
            )
        else:
            plain(f"{layer}.ffn.gate.bias", experts, dtype=torch.float32)
        mlp(f"{layer}.ffn.shared_experts", fp8)
        for expert in range(experts):
            mlp(f"{layer}.ffn.experts.{expert}", fp4)
    for name in ("embed", "head"):
        plain(f"{name}.weight", config["vocab_size"], hidden)
    for name in ("norm", "mtp.0.norm", "mtp.0.enorm", "mtp.0.hnorm"):
        plain(f"{name}.weight", hidden)
    for name in ("hc_head", "mtp.0.hc_head"):
        gates(name, streams, 1)
    for name in ("mtp.0.e_proj", "mtp.0.h_proj"):
        fp8(name, hidden, hidden)
    return tensors


def save_published(folder, config, fp8=True):
    """Save random weights. Without `fp8`, such matrices are floats that Q8_0 holds exactly."""
    torch.manual_seed(0)
    tensors = {}
    for name, (shape, dtype) in published_tensors(config).items():
        if dtype == torch.long:
            tensors[name] = torch.rand(shape[0], config["n_routed_experts"]).topk(shape[1]).indices
        elif dtype == torch.int8:
            tensors[name] = torch.randint(-128, 128, shape, dtype=dtype)
        elif dtype == torch.float8_e8m0fnu:
            if tensors[name.replace(".scale", ".weight")].itemsize == 1:
                tensors[name] = torch.randint(121, 123, shape, dtype=torch.uint8).view(dtype)
        elif dtype == torch.float8_e4m3fn and not fp8:
            tensors[name] = torch.randint(-127, 128, shape).index_fill(1, torch.arange(0, shape[1], 32), 127)
            tensors[name] = tensors[name].half() / 512
        else:
            spread = 3 if dtype == torch.float8_e4m3fn else 0.3 if len(shape) == 1 else 0.1
            tensors[name] = (spread * torch.randn(shape) + name.endswith("norm.weight")).to(dtype)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        quantization_config=FineGrainedFP8Config(dequantize=True),
    )


@torch.no_grad()
def expected_with_mtp(folder, tokens):
    """The model's logits for all tokens but the last, and then its MTP layer's.

    transformers has no such layer for this family. But apart from its input, it is a model of one layer.
    """
    saved, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    own = {name.removeprefix("mtp.0."): each for name, each in saved.items() if name.startswith("mtp.")}
    tensors = {name: saved[name] for name in ("embed.weight", "head.weight")}
    tensors |= {name: each for name, each in own.items() if name.startswith(("norm", "hc_head"))}
    tensors |= {f"layers.0.{name}": each for name, each in own.items() if "attn" in name or "ffn" in name}
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, Path(scratch, "model.safetensors"), {"format": "pt"})
        one_layer = config | {"num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}
        Path(scratch, "config.json").write_text(json.dumps(one_layer))
        model, mtp = in_transformers(folder), in_transformers(scratch)

    def project(x, side):
        weight = own[f"{side}_proj.weight"].float()
        if (scale := own.get(f"{side}_proj.scale")) is not None:
            weight *= torch.kron(scale.float(), torch.ones(128, 128))
        return F.rms_norm(x, x.shape[-1:], own[f"{side}norm.weight"].float(), 1e-6) @ weight.T

    streams, ids = [], torch.tensor([tokens])
    model.model.layers[-1].register_forward_hook(lambda _, inputs, output: streams.append(output))
    logits = model(ids[:, :-1]).logits
    inputs = project(model.model.embed_tokens(ids[:, 1:]), "e")[:, :, None] + project(streams[0], "h")
    mtp.model.layers[0].register_forward_pre_hook(lambda *_: (inputs,))
    return torch.cat([logits, mtp(ids[:, 1:]).logits])


def run_with_mtp(folder, mtp_source, kernels, tokens):
    """Our counterpart of `expected_with_mtp`, in chunks that cut through groups."""
    decoder, pieces = load_decoder(folder, kernels, LoadOptions(mtp=mtp_source)), []
    decoder.allocate_kv_cache(len(tokens), num_blocks=32, num_states=1)
    for start, end in [(0, 126), (126, 127), (127, 128), (128, 290), (290, len(tokens) - 1)]:
        slots, rows = [0 if position else NO_STATE for position in range(start, end + 1)], range(end - start)
        spans = [Span(start, end - start, range(31, -1, -1), state_slots=slots)]
        logits = decoder.forward(ModelInput(tokens[start:end], spans, rows))
        batch, mtp = ForwardBatch(kernels, spans, rows), decoder.mtp
        hidden_states = mtp(
            decoder.embed(tokens[start + 1 : end + 1], batch), mtp.target_hidden_states, batch
        )
        drafted = kernels.to_numpy(decoder.logits(mtp.for_lm_head(hidden_states, batch), batch))
        pieces.append(torch.stack([torch.from_numpy(logits), torch.from_numpy(drafted)]))
    return torch.cat(pieces, dim=1)
