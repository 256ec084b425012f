"""A small random model of each family that can see, and what transformers and PEFT compute with it."""

import base64
import copy
import io
import json
import sys
from importlib import import_module
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, TokenizersBackend

from app.models.vision_families import VISION_FAMILIES
from app.protocol.openai.request import ChatCompletionRequest
from app.protocol.validation import validate_body
from tests.checkpoints import SHAPE
from tests.models.families import DELTA_NET, EXPERTS, GEMMA4, SHARED_EXPERT, WINDOWS

SPECIAL = [
    *(
        "<pad>",
        "<turn>",
        "<end>",
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
    ),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<|video|>", "<|audio|>"),
]
IDS = {token: 257 + index for index, token in enumerate(SPECIAL)}
VOCAB_SIZE = 301
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 32, "patch_size": 4}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": SHAPE["hidden_size"],
    "patch_size": 4,
    "num_position_embeddings": 16,
}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 4, "use_clipped_linears": True}
GEMMA4_TOWER |= {"position_embedding_size": 630}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}


class Family(NamedTuple):
    in_template: str  # what the template writes for an image
    tokens: dict
    text: dict
    tower: dict
    image_processor: dict
    processor: dict = {}  # noqa: RUF012
    config: dict = {}  # noqa: RUF012


IDEFICS = Family(
    "<image>", {"image": "<image>"}, {"model_type": "llama"}, SIGLIP, TILES, {"image_seq_len": 16}
)
QWEN = "<|vision_start|><|image_pad|><|vision_end|>", {"image": "<|image_pad|>"}
FAMILIES = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS._replace(image_processor=TILES | {"do_image_splitting": False}),
    "gemma3": Family(
        "<start_of_image>",
        {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"},
        WINDOWS,
        SIGLIP | {"vision_use_head": False},
        {"size": {"height": 32, "width": 32}},
        {"image_seq_length": 16},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": Family(
        "<|image|>",
        {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"},
        GEMMA4
        | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": VOCAB_SIZE}
        | {"num_kv_shared_layers": 2, "use_bidirectional_attention": "vision"},
        GEMMA4_TOWER,
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
    "mistral3": Family(
        "[IMG]",
        {"image": "[IMG]"},
        {"model_type": "mistral"},
        TOWER | {"model_type": "pixtral", "patch_size": 4, "image_size": 48},
        {"size": {"longest_edge": 48}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "qwen3_5": Family(
        *QWEN,
        DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}},
        QWEN_TOWER,
        QWEN_PROCESSOR,
    ),
    "qwen3_vl": Family(
        *QWEN, {"rope_parameters": MROPE}, QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}, QWEN_PROCESSOR
    ),
}
FAMILIES |= {
    f"{family}_moe": FAMILIES[family]._replace(text=FAMILIES[family].text | experts)
    for family, experts in [("qwen3_5", SHARED_EXPERT), ("qwen3_vl", EXPERTS)]
}


def template(image):
    """Like SmolVLM's first template, it shows nothing of a content that is a string."""
    return (
        "{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
        "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    ).replace("IMAGE", image)


def save_vision_model(folder, family, spec=None):
    image, tokens, text, tower, image_processor, processor, config = spec or FAMILIES[family]
    ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": IDS["<pad>"], "eos_token_id": None, "bos_token_id": None}
    config = copy.deepcopy(config | {"text_config": SHAPE | ids | text, "vision_config": tower})
    suffix = "index" if family in ("gemma3", "mistral3") else "id"
    config |= {f"{name}_token_{suffix}": IDS[token] for name, token in tokens.items()}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config))
    for name, parameter in model.named_parameters():  # many start as zeros or ones, which would hide faults
        parameter.data += torch.randn_like(parameter) * (0.1 if "A_log" not in name else 0)
    for name, limit in model.named_buffers():
        if name.endswith(("_min", "_max")):
            limit.fill_(1.5 if name.endswith("_max") else -1.5)
    model.save_pretrained(folder)

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "hi"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: i for i, each in enumerate(alphabet)}, [("h", "i")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    named = {f"{name}_token": token for name, token in tokens.items()}
    named |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|audio|>")
    tokenizer = TokenizersBackend(tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=named)
    tokenizer.chat_template = template(image)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def save_vision_adapter(folder, base, seed=1, **settings):
    """Save an adapter on every linear layer, unless `settings` say otherwise."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "r": 4} | settings)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name and "lora_B" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts, role="user"):
    """Return an OpenAI message of texts and images."""
    return {
        "role": role,
        "content": [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in parts
        ],
    }


def chat(*messages):
    body = validate_body(ChatCompletionRequest, {"model": "base", "messages": list(messages)})
    return body.to_chat(body.messages)


def _pixtral_processor():
    """Import it with Pillow's image processor in the place of torchvision's."""
    package = "transformers.models.pixtral"
    sys.modules.setdefault(
        f"{package}.image_processing_pixtral", import_module(f"{package}.image_processing_pil_pixtral")
    )
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def reference_processor(folder, **overrides):
    """Return transformers' whole processor, but for its parts for audio and video."""
    family = VISION_FAMILIES[AutoConfig.from_pretrained(folder).model_type]
    theirs = getattr(transformers, family.processor) if family.processor else _pixtral_processor()
    tokenizer = TokenizersBackend.from_pretrained(folder)
    parts = dict.fromkeys(theirs.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": getattr(transformers, family.image_processor).from_pretrained(folder, **overrides),
    }
    lenient = type(theirs.__name__, (theirs,), {"check_argument_for_proper_class": lambda *_: None})
    settings = json.loads((folder / "processor_config.json").read_text())
    return lenient(**parts, **settings, chat_template=tokenizer.chat_template)


def reference(folder, messages, adapter=None, max_tokens=8, processor=None):
    """Return the prompt's tokens, the greedy tokens and their logprobs, as transformers computes them."""
    processor = processor or reference_processor(folder)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(json.loads(json.dumps(messages)), **options)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    output = model.eval().generate(
        **inputs, do_sample=False, max_new_tokens=max_tokens, return_dict_in_generate=True, output_logits=True
    )
    prompt = inputs["input_ids"][0].tolist()
    logprobs = [logits[0].log_softmax(0).max().item() for logits in output.logits]
    return prompt, output.sequences[0, len(prompt) :].tolist(), logprobs
