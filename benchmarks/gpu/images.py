"""A chat with an image, through the engine that the server runs, against transformers in float32."""

import asyncio
import base64
import io
import json
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil, TokenizersBackend

from app.engine.async_engine import AsyncEngine
from app.messages import ChatPrompt, Delta, GenerateRequest, Logprob, Target
from app.messages.images import ImageInput
from benchmarks.gpu.driver import GREEDY
from benchmarks.gpu.results import TOLERANCE, Check, Figure, Outputs, Result, contrast, runs_on
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import rates
from benchmarks.gpu.weights import RandomModel

TOP_LOGPROBS = 20
IMAGE_TOKENS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
).replace("IMAGE", "".join(IMAGE_TOKENS.values()))


class Reply(NamedTuple):
    prompt: list[int]
    logprobs: list[Logprob]


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    ids = _save_processor(folder)
    RandomModel.save(folder, AutoModelForImageTextToText, fields | ids, setting)
    side, length = setting.work.image_side, setting.work.checked_tokens
    image, other = (_noise(side, side * 3 // 2, setting) for _ in range(2))

    with closing(AsyncEngine("images", setting.generator_config(folder), folder, setting.threads)) as engine:
        yield runs_on("images", engine.info.runtime, setting.fast_runtime, engine.info.warnings)
        reply = _ask(engine, _request(image, length))
        speeds = rates(1, partial(_ask, engine), lambda: _request(_noise(side, side, setting), 1), setting)
    label = f"{side}-pixel image to the first token, ms"
    yield Figure(f"images: {label}", [1000 / speed for speed in speeds], column=label)
    del engine
    setting.release()

    expected, misled = _logprobs(folder, reply, [image, other], setting)
    pairs = zip(reply.logprobs, expected, strict=True)
    errors = [
        np.array([each.logprob - row[each.token_id] for each in ours.top]) / row.std() for ours, row in pairs
    ]
    worst = float(np.sqrt(np.mean(np.square(errors), axis=1)).max())
    yield Check.at_most("images: top logprobs, against transformers", worst, TOLERANCE[setting.dtype])
    centred = (each - each.mean(axis=1, keepdims=True) for each in (misled, expected))
    yield contrast("one image against another", *centred, setting.dtype)


def _save_processor(folder: Path) -> dict[str, int]:
    """Save a tokenizer of single bytes and Qwen's image processor. Return the config's token ids."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(IMAGE_TOKENS.values()))
    TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"patch_size": 16, "min_pixels": 32**2, "max_pixels": 2**22})
    )
    return {f"{name}_token_id": backend.token_to_id(token) for name, token in IMAGE_TOKENS.items()}


def _noise(width: int, height: int, setting: Setting) -> Image.Image:
    """Return a new image with a colour of its own, as the features of pure noise average out."""
    colour = Image.new("RGB", (width, height), tuple(setting.draw.randbytes(3)))
    return Image.blend(
        colour, Image.frombytes("RGB", colour.size, setting.draw.randbytes(3 * width * height)), 0.5
    )


def _request(image: Image.Image, length: int) -> GenerateRequest:
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    sent = ImageInput(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    chat = ChatPrompt([{"role": "user", "content": f"See{sent.marker}What?"}], images={sent.marker: sent})
    return GenerateRequest(
        Target("images"), chat, GREEDY, length, ignore_eos=True, logprobs=TOP_LOGPROBS, return_token_ids=True
    )


def _ask(engine: AsyncEngine, request: GenerateRequest) -> Reply:
    async def collect() -> list[Delta]:
        return [event async for event in engine.generate(request) if isinstance(event, Delta)]

    deltas = asyncio.run(collect())
    return Reply(list(deltas[0].prompt_token_ids), [each for delta in deltas for each in delta.logprobs])


@torch.inference_mode()
def _logprobs(folder: Path, reply: Reply, images: list[Image.Image], setting: Setting) -> list[Outputs]:
    """Return what each of a reply's tokens is chosen from, with each of some images in the prompt."""
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, device_map=setting.device
    )
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
    is_image = [token == model.config.image_token_id for token in reply.prompt]
    tokens = [each.token_id for each in reply.logprobs[:-1]]
    inputs = {
        "input_ids": torch.tensor([reply.prompt + tokens], device=setting.device),
        "mm_token_type_ids": torch.tensor([is_image + [0] * len(tokens)], device=setting.device),
    }
    pixels = (processor(image, return_tensors="pt").to(setting.device) for image in images)
    outputs = (
        model(**inputs, **each, logits_to_keep=len(reply.logprobs), use_cache=False) for each in pixels
    )
    return [output.logits[0].log_softmax(1).cpu().numpy() for output in outputs]
