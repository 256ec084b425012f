"""Reads and writes the folder of a trained router."""

from contextlib import AbstractContextManager
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, Field

from app.encoders.router.heads import TrainedHead
from app.encoders.router.inputs import RouterInputSpec
from app.errors import LoadError
from app.sources.encoder_adapters import ROUTER_ENCODER, ROUTER_HEAD, ROUTER_MANIFEST, is_only_adapter
from app.sources.output_folder import OutputFolder

FORMAT = 2  # format 1 is the same, but never has a distance score
LORA_FORMAT = 3  # the same again, with a LoRA in place of the encoder's weights
MANIFEST, HEAD, ENCODER = ROUTER_MANIFEST, ROUTER_HEAD, ROUTER_ENCODER
REPORT, PLOT = "report.txt", "report.svg"
MISTAKES, TEST_MISTAKES = "mistakes.csv", "test_mistakes.csv"


class Versioned(BaseModel):
    """The one field that the manifest has in every version of the format."""

    roundhouse_router: int  # the format's version


class Manifest(Versioned):
    """The content of `router.json`."""

    labels: tuple[str, ...]
    uses_history: bool
    feature_means: tuple[float, ...]
    min_confidence: float = Field(ge=0, le=1)
    source: str
    fine_tuned: bool


def is_router(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_head(folder: Path) -> tuple[TrainedHead, float]:
    """Return the head and its calibrated confidence threshold."""
    content = (folder / MANIFEST).read_bytes()
    if (found := Versioned.model_validate_json(content).roundhouse_router) not in (1, FORMAT, LORA_FORMAT):
        raise LoadError(
            f"The router in {folder} has format {found}, and this version reads formats up to {LORA_FORMAT}."
        )
    manifest = Manifest.model_validate_json(content)
    state = safetensors.torch.load((folder / HEAD).read_bytes())
    spec = RouterInputSpec(manifest.uses_history, manifest.feature_means)
    head = TrainedHead(manifest.labels, spec, dim=state["centre"].shape[1])
    if "centroids" in state:
        head.add_distance_score(
            state["centroids"], float(state["distance_weight"]), float(state["distance_bias"])
        )
    head.load_state_dict(state)
    return head, manifest.min_confidence


def write_head(folder: Path, head: TrainedHead, min_confidence: float, source: str, fine_tuned: bool) -> None:
    manifest = Manifest(
        roundhouse_router=LORA_FORMAT if is_only_adapter(folder / ENCODER) else FORMAT,
        labels=head.labels,
        uses_history=head.spec.uses_history,
        feature_means=head.spec.default_features,
        min_confidence=min_confidence,
        source=source,
        fine_tuned=fine_tuned,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (folder / HEAD).write_bytes(safetensors.torch.save(head.state_dict()))


def staging_folder(out: Path) -> AbstractContextManager[Path]:
    """Yield an empty folder, which replaces `out` if the block succeeds. A failure leaves `out` alone."""
    names = MANIFEST, HEAD, ENCODER, REPORT, PLOT, MISTAKES, TEST_MISTAKES
    return OutputFolder(out.expanduser().resolve(), "router", names, _has_manifest).replacing()


def _has_manifest(folder: Path) -> bool:
    """Return whether the manifest is ours, because another program may have a file of the same name."""
    try:
        Versioned.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return True
