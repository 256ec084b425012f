"""Random steering files, and what they mean as forward hooks on a transformers model."""

import gguf
import numpy as np
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

# The names that a site's last module may have, in the order of preference.
MIXERS = ("self_attn", "attn", "attention", "linear_attn", "mamba", "conv")
FFNS = ("post_feedforward_layernorm", "mlp", "feed_forward", "fc2")
SITES = {"both": ["ffn", "attention"], "ffn": ["ffn"], "heads": ["attention"]}


def save_control_vector(path, tensors, **metadata):
    """As repeng exports one."""
    writer = gguf.GGUFWriter(path, "controlvector")
    for key, value in metadata.items():
        writer.add_string(key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_directions(folder, base, seed=0):
    """A generator's `steering`: a control vector, and a matrix for each of `SITES`. They overlap."""
    folder.mkdir(exist_ok=True)
    model, random = AutoConfig.from_pretrained(base), np.random.default_rng(seed)
    shape = model.num_hidden_layers, model.hidden_size
    common, config = random.normal(size=shape), {}
    for name, sites in SITES.items():
        vectors = (common + random.normal(size=shape)) / 10  # not of length 1, as ds4 does not normalise
        vectors.astype("<f4").tofile(folder / f"{name}.f32")
        config[name] = {"source": str(folder / f"{name}.f32"), "sites": sites}
    tensors = {f"direction.{i}": random.normal(size=shape[1]).astype("f4") for i in range(1, shape[0], 2)}
    return config | {"added": {"source": str(save_control_vector(folder / "added.gguf", tensors))}}


def layers_of(model):
    count = model.config.num_hidden_layers
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)


def modules_at(layer, site):
    """The modules whose outputs add up to a site."""
    if site == "residual":
        return [layer]
    has_post_norms = hasattr(layer, "post_feedforward_layernorm")
    mixers = ("post_attention_layernorm",) if has_post_norms else MIXERS
    found = [m for name in (FFNS if site == "ffn" else mixers) if (m := getattr(layer, name, None))]
    return found[:1] or [
        m for name in ("block_sparse_moe", "shared_mlp") if (m := getattr(layer, name, None))
    ]


def on_output(module, edit):
    def hook(module, inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    module.register_forward_hook(hook)


def hooked_model(base, config, scales, adapter=None):
    """A transformers model that is steered by hooks, which run in the order of the directions' names."""
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    layers = layers_of(model)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    for name, scale in sorted(scales.items()):
        source = config[name]["source"]
        if source.endswith(".gguf"):
            for tensor in gguf.GGUFReader(source).tensors:
                step = scale * torch.tensor(tensor.data)
                on_output(layers[int(tensor.name.split(".")[1])], lambda y, step=step: y + step)
            continue
        for layer, d in zip(
            layers, torch.tensor(np.fromfile(source, "<f4")).view(len(layers), -1), strict=True
        ):
            for module in [each for site in config[name]["sites"] for each in modules_at(layer, site)]:
                on_output(module, lambda y, d=d, scale=scale: y - scale * d * (y @ d)[..., None])
    return model


def greedy_tokens(model, prompt, count):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()
