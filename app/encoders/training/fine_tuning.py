"""Fine-tunes an encoder together with its head."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm
from transformers import get_linear_schedule_with_warmup

from app.encoders.micro_batches import group_by_length, token_budget
from app.encoders.models.encoder import Encoder
from app.encoders.native.model import BACKBONES
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.heads import TrainedHead
from app.errors import ConfigError, ModelFault

BATCH_SIZE = 64
TRAINED_WEIGHTS = 30_000_000  # by default: all of a MiniLM, or the last four layers of a BERT-base
HEAD_LR_MULTIPLIER = 30  # the head's weights are that much larger than the encoder's
LORA_HEAD_LR_MULTIPLIER = 3  # a LoRA's own rate is ten times as high
LABEL_SMOOTHING = 0.1  # the fitted head is right on most examples, which would leave little to learn from


class FineTuningArgs(NamedTuple):
    """The hyperparameters of fine-tuning that a user can set."""

    epochs: int
    learning_rate: float
    layers: int | None = None  # how many of the encoder's last layers to train; None: see `choose_layers`
    lora_rank: int | None = None  # None: train the encoder's own weights


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bfloat16, which is then several times as fast."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_layers(encoder: Encoder, args: FineTuningArgs) -> FineTuningArgs:
    """Unless the user has chosen, train only as many of a large encoder's last layers as a CPU can afford."""
    if args.layers or not _is_known_family(encoder):
        return args
    stack = _last_layers(encoder.transformer, None)
    count = max(1, TRAINED_WEIGHTS // sum(weight.numel() for weight in stack[-1].parameters()))
    return args._replace(layers=count) if count < len(stack) else args


def frozen_layers(encoder: Encoder, args: FineTuningArgs) -> list[torch.nn.Module]:
    """Return the first layers, which are not trained, if their outputs can be kept."""
    if not (args.layers and _is_known_family(encoder)) or encoder.is_unbatched:
        return []
    return list(_last_layers(encoder.transformer, None))[: -args.layers]


def _is_known_family(encoder: Encoder) -> bool:
    transformer = encoder.transformer
    return transformer.config.model_type in BACKBONES and not transformer.is_remote_code()


def mixed_precision(encoder: Encoder, bf16: bool) -> torch.autocast:
    """Return a context in which matrix products are in bfloat16 if `bf16`. The weights stay in float32."""
    return torch.autocast(encoder.transformer.device.type, torch.bfloat16, enabled=bf16)


def add_lora(transformer: Any, args: FineTuningArgs) -> None:
    """Give each linear layer that is to be trained a LoRA, in place. That freezes all other weights."""
    from peft import LoraConfig

    trained = {id(module) for module in _last_layers(transformer, args.layers).modules()}
    names = [
        name
        for name, module in transformer.named_modules()
        if id(module) in trained and type(module) is torch.nn.Linear
    ]
    torch.manual_seed(0)
    rank = args.lora_rank or 0
    transformer.add_adapter(
        LoraConfig(task_type="FEATURE_EXTRACTION", r=rank, lora_alpha=2 * rank, target_modules=names)
    )


def freeze(encoder: Encoder, args: FineTuningArgs) -> torch.nn.Module:
    """Freeze the weights that fine-tuning leaves alone, and return the module that holds the others."""
    transformer = encoder.transformer
    # Embeddings stay frozen. Updating only the examples' few words would move them away from their synonyms.
    transformer.get_input_embeddings().requires_grad_(False)
    if args.layers is None:
        return encoder
    layers = _last_layers(transformer, args.layers)
    if args.lora_rank:
        return layers
    transformer.requires_grad_(False)
    return layers.requires_grad_(True)


def _last_layers(transformer: Any, layers: int | None) -> torch.nn.ModuleList:
    depth = getattr(transformer.config, "num_hidden_layers", None)
    lists = (module for module in transformer.modules() if isinstance(module, torch.nn.ModuleList))
    if (stack := next((module for module in lists if len(module) == depth), None)) is None:
        raise ConfigError(f"--layers cannot find separate layers in {type(transformer).__name__}. Omit it.")
    if layers and layers > len(stack):
        raise ConfigError(f"--layers is {layers}, and the encoder has only {len(stack)}.")
    return stack[-(layers or 0) :]


def fine_tune(
    encoder: Encoder, head: TrainedHead, data: RouterDataset, args: FineTuningArgs, bf16: bool
) -> None:
    """Train both in place. The head must be fitted first, as a random one's gradients harm the encoder."""
    torch.manual_seed(0)
    batches = [
        b.tolist() for _ in range(args.epochs) for b in torch.randperm(len(data.inputs)).split(BATCH_SIZE)
    ]
    trained_part = freeze(encoder, args)
    trainable = [weight for weight in encoder.transformer.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trainable, lr=args.learning_rate, fused=True)
    head_rate = args.learning_rate * (LORA_HEAD_LR_MULTIPLIER if args.lora_rank else HEAD_LR_MULTIPLIER)
    optimiser.add_param_group({"params": head.parameters(), "lr": head_rate})
    lr_scheduler = get_linear_schedule_with_warmup(optimiser, len(batches) // 10, len(batches))

    trained_part.train()  # frozen layers get no dropout
    for batch in (progress := tqdm(batches, "Fine-tuning", unit="step")):
        total = 0.0
        for loss in _losses(encoder, head, data, batch, bf16):
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(trainable, 1.0).isfinite():
            raise ModelFault("Fine-tuning diverged. Try a lower --learning-rate.")
        optimiser.step()
        optimiser.zero_grad()
        lr_scheduler.step()
        progress.set_postfix(loss=f"{total:.3f}", refresh=False)
    encoder.eval()


def _losses(
    encoder: Encoder, head: TrainedHead, data: RouterDataset, batch: list[int], bf16: bool
) -> Iterator[torch.Tensor]:
    """Yield a batch's loss in micro-batches of similar lengths, which saves padding and bounds memory."""
    lengths = [len(data.inputs[index]) * data.tokenizer.spec.num_sequences for index in batch]
    sample_weights = data.sample_weights
    # Activations take half the memory in bfloat16, and the weights are cast again for every micro-batch.
    budget = token_budget(encoder.transformer.device.type) // (1 if bf16 else 2)
    for group in group_by_length(lengths, budget):
        indices = [batch[position] for position in group]
        ids, mask, features = data.tokenizer.collate([data.inputs[index] for index in indices])
        with mixed_precision(encoder, bf16):
            embeddings = encoder(encoder.to_tensor(ids), encoder.to_tensor(mask)).float().cpu()
        logits, targets = head(embeddings, torch.from_numpy(features)), data.targets[indices]
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=LABEL_SMOOTHING)
        yield losses @ sample_weights[indices] / BATCH_SIZE
