"""`roundhouse train-steering`: makes a steering file from contrasting prompts."""

import argparse
import math
import os
import unicodedata
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.arguments import between
from app.errors import ConfigError, LoadError

if TYPE_CHECKING:
    from app.sources.steering_files import Site


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "positive", type=Path, metavar="POSITIVE", help="a text file of prompts with the trait, one to a line"
    )
    add("negative", type=Path, metavar="NEGATIVE", help="similar prompts without it, or with its opposite")
    add("--source", required=True, metavar="MODEL", help="the base model: a hub id, a folder or a GGUF file")
    add(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="NAME.gguf for a control vector, which is added; NAME.f32 for a matrix, which is projected out",
    )
    add("--site", choices=["ffn", "attention"], help="the output that a matrix is for (default: ffn)")
    add(
        "--layers",
        type=between(0, math.inf, int),
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="to steer, counted from 0 (default: the middle half for a control vector, and all for a matrix)",
    )
    add("--raw", action="store_true", help="apply no chat template to the prompts")
    add("--revision", help="of a source on the hub")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")


def run(arguments: argparse.Namespace) -> None:
    """Make a steering direction from two files of contrasting prompts."""
    out = Path(os.path.expanduser(arguments.out)).absolute()  # noqa: PTH111  (Path.expanduser can raise)
    site = _check_options(arguments, out)
    texts = [read_prompts(path) for path in (arguments.positive, arguments.negative)]
    if Counter(texts[0]) == Counter(texts[1]):
        raise ConfigError("The two files have the same prompts, so there is no direction between them.")
    print(f"Read {len(texts[0])} positive and {len(texts[1])} negative prompts.")

    from tqdm import tqdm

    from app import sources
    from app.config import GeneratorConfig, name_layers
    from app.engine.steering import direction_shape
    from app.engine.steering_training import ActivationRecorder, fit_direction
    from app.models.checkpoint import read_config
    from app.models.preflight import check_before_download
    from app.sources.steering_files import write_direction

    check_before_download(arguments.source, arguments.revision)
    folder = sources.fetch(arguments.source, arguments.revision)
    layers = _choose_layers(arguments.layers, direction_shape(folder)[0], site)
    model = ActivationRecorder(
        GeneratorConfig(source=arguments.source, device=arguments.device), folder, site
    )
    prompts = [[model.encode(text, as_chat=not arguments.raw) for text in each] for each in texts]
    with tqdm(total=sum(map(len, prompts)), unit="prompt", disable=None) as progress:
        positive, negative = (model.mean(each, progress.update) for each in prompts)
    direction = fit_direction(positive, negative, site, layers)
    try:
        write_direction(out, direction, read_config(folder).model_type)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from None

    sign, sites = ("positive", "") if site == "residual" else ("negative", f", sites: [{site}]")
    print(f"Wrote a direction for layers {name_layers(layers)}, with the hash {direction.digest}.")
    print(f"Give the generator `steering: {{NAME: {{source: {out}{sites}}}}}`.")
    print(f"A {sign} scale steers towards {arguments.positive.name}.")


def read_prompts(path: Path) -> list[str]:
    """Return a file's lines, apart from empty ones and comments, which start with `#`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise LoadError(f"{path} has null bytes, so it is not text in UTF-8. Save the file as UTF-8.")
    lines = map(str.strip, unicodedata.normalize("NFC", text).split("\n"))
    if not (prompts := [line for line in lines if line and not line.startswith("#")]):
        raise LoadError(f"{path} has no prompts. Write one on each line.")
    return prompts


def _check_options(arguments: argparse.Namespace, out: Path) -> "Site":
    """Check what needs no model, and return the site to train for."""
    if not arguments.source:
        raise ConfigError("--source is empty. Give it a hub id, a folder or a GGUF file.")
    if out.suffix not in (".gguf", ".f32"):
        raise ConfigError("--out must end in .gguf, for a control vector, or in .f32, for a matrix.")
    if not out.parent.is_dir():
        raise ConfigError(f"Cannot write {out}: there is no folder {out.parent}.")
    if out.resolve() == Path(os.path.expanduser(arguments.source)).resolve():  # noqa: PTH111
        raise ConfigError("--out is the model's own file. Choose another name.")
    if out.suffix == ".f32":
        return "attention" if arguments.site == "attention" else "ffn"
    if arguments.site:
        raise ConfigError("A control vector is added to the residual stream, so --site needs --out NAME.f32.")
    return "residual"


def _choose_layers(given: list[int] | None, total: int, site: "Site") -> range:
    lowest = int(site == "residual")  # llama.cpp's format has no layer 0
    margin = total // 4 if site == "residual" else 0
    first, last = given or (max(lowest, margin), total - 1 - margin)
    if not lowest <= first <= last < total:
        raise ConfigError(f"--layers must be in order and from {lowest} to {total - 1}, not {first} {last}.")
    return range(first, last + 1)
