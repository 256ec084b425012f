"""Drawn shapes, and an adapter that is trained to give each a name that SmolVLM would not."""

import random

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.images.models import user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Name it."
NAMES = {"Alpha": (3, "red"), "Delta": (4, "blue"), "Echo": (40, "green")}  # each shape's corners and colour


def draw(name, seed):
    image, rng, (corners, colour) = Image.new("RGB", (128, 128), "white"), random.Random(seed), NAMES[name]
    circle = rng.randint(50, 78), rng.randint(50, 78), rng.randint(30, 48)
    ImageDraw.Draw(image).regular_polygon(circle, corners, rng.randrange(360), colour)
    return image


def train(folder, steps=20):
    """Train the tower, the projector and the decoder. The processor that is saved too keeps images small."""
    small = {"do_image_splitting": False, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = AutoProcessor.from_pretrained(SMOLVLM, **small)
    torch.manual_seed(0)
    config = LoraConfig(
        lora_alpha=16, target_modules=r".*(11\.mlp\.fc1|projection\.proj|2\d\.mlp\.down_proj)"
    )
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-3)
    for step in range(steps):
        chats = [
            [user(draw(name, f"{name}{step}"), QUESTION), user(name, role="assistant")] for name in NAMES
        ]
        batch = processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors="pt")
        logits = model(**batch, logits_to_keep=4).logits[:, :2]  # for the name and the end of the turn
        torch.nn.functional.cross_entropy(logits.mT, batch["input_ids"][:, -3:-1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
