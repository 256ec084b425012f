"""A trained router on disk."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, Field

from app.encoders.router.heads import TrainedHead
from app.encoders.router.turns import Context
from app.errors import LoadError

FORMAT = 1
MANIFEST, HEAD, ENCODER = "router.json", "head.safetensors", "encoder"
REPORT, PLOT = "report.txt", "report.svg"


class Versioned(BaseModel):
    roundhouse_router: int  # the format


class Manifest(Versioned):
    labels: tuple[str, ...]
    uses_history: bool
    feature_means: tuple[float, ...]
    min_confidence: float = Field(ge=0, le=1)
    source: str
    fine_tuned: bool


def is_router(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def encoder_folder(folder: Path) -> Path:
    """Wherever an encoder is wanted, a trained router stands for its own."""
    return folder / ENCODER if is_router(folder) else folder


def read_head(folder: Path) -> tuple[TrainedHead, float]:
    """The head, and its calibrated threshold."""
    content = (folder / MANIFEST).read_bytes()
    if (found := Versioned.model_validate_json(content).roundhouse_router) != FORMAT:
        raise LoadError(f"The router in {folder} has format {found}, and this version reads format {FORMAT}.")
    manifest = Manifest.model_validate_json(content)
    state = safetensors.torch.load((folder / HEAD).read_bytes())
    context = Context(manifest.uses_history, manifest.feature_means)
    head = TrainedHead(manifest.labels, context, dim=state["centre"].shape[1])
    head.load_state_dict(state)
    return head, manifest.min_confidence


def write_head(folder: Path, head: TrainedHead, min_confidence: float, source: str, fine_tuned: bool) -> None:
    manifest = Manifest(
        roundhouse_router=FORMAT,
        labels=head.labels,
        uses_history=head.context.history,
        feature_means=head.context.default_features,
        min_confidence=min_confidence,
        source=source,
        fine_tuned=fine_tuned,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (folder / HEAD).write_bytes(safetensors.torch.save(head.state_dict()))


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `out` if the block ends well. Failure changes nothing."""
    out = out.expanduser().resolve()
    try:
        _refuse_other_files(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            draft = Path(scratch, "new")
            draft.mkdir()
            yield draft
            _refuse_other_files(out)  # again, as training takes a while
            _swap(draft, out, aside=Path(scratch, "old"))
    except OSError as error:
        raise LoadError(f"The router cannot be written to {out}: {error.strerror or error}.") from error


def _refuse_other_files(out: Path) -> None:
    names = {entry.name for entry in out.iterdir()} if out.exists() else set()
    if names and _has_manifest(out):
        names -= {MANIFEST, HEAD, ENCODER, REPORT, PLOT}
    if names:
        raise LoadError(
            f"{out} holds '{min(names)}', which is no part of a trained router and would be lost. "
            "Move it, or choose another folder."
        )


def _has_manifest(folder: Path) -> bool:
    """Another program may have a file of the same name."""
    try:
        Versioned.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _swap(draft: Path, out: Path, aside: Path) -> None:
    try:
        if out.exists():
            out.rename(aside)
        draft.rename(out)
    finally:
        if aside.exists() and not out.exists():
            aside.rename(out)
