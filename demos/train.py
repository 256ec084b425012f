"""Train the demo adapters and write the router's examples: `python -m demos.train`."""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random

from safetensors.torch import load_file, save_file

from demos.chatter import chatter
from demos.notes import note
from demos.questions import question

BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
HERE = Path(__file__).parent
SEED = 0
NUM_ROWS, HELD_OUT = 400, 32
# Only the upper layers adapt, so the backward pass stops early and the file stays small.
OPTIONS = ("--rank=4", "--layers=12", "--epochs=1", "--batch-size=5", "--learning-rate=0.001")

Example = tuple[str, str]  # a user's message, and the answer or the label to learn
Maker = Callable[[Random], Example]


def distinct(make: Maker, count: int) -> list[Example]:
    random = Random(SEED)
    examples: dict[str, str] = {}
    while len(examples) < count:
        examples.setdefault(*make(random))
    return list(examples.items())


def write_rows(path: Path, header: Example, rows: Iterable[Example]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def make_adapter(folder: Path, make: Maker) -> None:
    """Run `roundhouse train-adapter`, and keep its config, and its weights in half precision."""
    examples = distinct(make, HELD_OUT + NUM_ROWS)
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch, "train.csv"), ("prompt", "expected"), examples[HELD_OUT:])
        write_rows(Path(scratch, "test.csv"), ("prompt", "expected"), examples[:HELD_OUT])
        command = (
            Path(sys.executable).with_name("roundhouse"),
            "train-adapter",
            "train.csv",
            "--test=test.csv",
        )
        subprocess.run([*command, "--source", BASE, "--out=run", *OPTIONS], cwd=scratch, check=True)
        shutil.copy(Path(scratch, "run/adapter_config.json"), folder)
        weights = load_file(Path(scratch, "run/adapter_model.safetensors"))
        halved = {name: weight.half() for name, weight in weights.items()}
        save_file(halved, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def write_routes() -> None:
    classes = [("database", question, 110), ("extraction", note, 110), ("general", chatter, 360)]
    rows = ((message, label) for label, make, count in classes for message, _ in distinct(make, count))
    write_rows(HERE / "routes.csv", ("text", "label"), rows)


if __name__ == "__main__":
    write_routes()
    make_adapter(HERE / "sql", question)
    make_adapter(HERE / "json", note)
