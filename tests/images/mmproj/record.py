"""Makes the files in this folder: small random models and their towers, from llama.cpp's converter in Q8_0.

Run `python -m tests.images.mmproj.record LLAMA_CPP_SOURCE`. The weights need no rounding, so each pair
of files must give the answer that transformers gave for its source, which is saved in `answers.json`.
"""

import json
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.gguf_families.record import DELTA_NET, SMALL, make_exact_in_q8_0
from tests.images.models import FAMILIES, IDS, MROPE, noise, reference, save_vision_model, user

FOLDER = Path(__file__).parent
MESSAGES = [user("Describe ", noise(40, 28), ".")]
UNPADDED = {"vocab_size": 257 + len(IDS)}  # the converter cuts Gemma's embedding to its tokenizer's size
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 8}
QWEN_TOWER = TOWER | {"out_hidden_size": 32, "patch_size": 16}
QWEN_PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
# How each differs from its family's usual model: in its text model, tower, image processor and processor.
MODELS = {
    "idefics3": ({}, TOWER, {}, {"image_seq_len": 4}),
    "gemma3": (
        {"query_pre_attn_scalar": 8, "layer_types": ["sliding_attention"] * 2} | UNPADDED,
        TOWER | {"patch_size": 4},
        {"image_seq_length": 16},
        {},
    ),
    "gemma4": (
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0} | UNPADDED,
        TOWER | {"head_dim": 16, "patch_size": 4, "standardize": True, "position_embedding_size": 96},
        {"max_soft_tokens": 280},
        {},
    ),
    "mistral3": ({}, TOWER | {"patch_size": 4, "hidden_act": "silu", "num_hidden_layers": 3}, {}, {}),
    "qwen3_5": (
        DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.75}},
        QWEN_TOWER,
        QWEN_PROCESSOR,
        {},
    ),
    "qwen3_vl": ({"head_dim": 12}, QWEN_TOWER | {"deepstack_visual_indexes": [1]}, QWEN_PROCESSOR, {}),
}


def record(family, base):
    usual, (text, tower, image_processor, processor) = FAMILIES[family], MODELS[family]
    spec = usual._replace(
        text=usual.text | SMALL | text,
        tower=usual.tower | tower,
        image_processor=usual.image_processor | HALVES | image_processor,
        processor=usual.processor | processor,
    )
    make_exact_in_q8_0(save_vision_model(base, family, spec) / "model.safetensors")
    answer = reference(base, MESSAGES)
    if family == "gemma3":  # the converter knows only the layout of Google's checkpoints
        saved = load_file(base / "model.safetensors")
        older = {
            name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in saved.items()
        }
        save_file(older, base / "model.safetensors")
    convert(base, family)
    return answer


def convert(base, family):
    import gguf
    from conversion import get_model_class
    from conversion.base import TextModel
    from conversion.llava import LlavaVisionModel

    config = json.loads((base / "config.json").read_text())
    [architecture] = config["architectures"]
    text = get_model_class("LlamaForCausalLM" if family == "idefics3" else architecture)
    text.no_mtp, text.set_vocab = True, TextModel._set_vocab_gpt2
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows real vocabularies by their hashes
    LlavaVisionModel.get_token_id = lambda _, token: IDS[token]
    for converter, prefix in (text, ""), (get_model_class(architecture, mmproj=True), "mmproj-"):
        converter(
            base, gguf.LlamaFileType.MOSTLY_Q8_0, FOLDER / f"{prefix}{family}.gguf", model_name="random"
        ).write()


def main(source):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # the converter needs its own version
    sys.path[:0] = [source, f"{source}/gguf-py"]
    answers = {}
    for family in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            answers[family] = record(family, Path(scratch))
    (FOLDER / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(sys.argv[1])
