"""Records which texts an encoder was fine-tuned on, so that a later training never holds those out.

Their scores would be too good, and would set the threshold too high.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from app.encoders.router.examples import LabelledText

_FILE = "fine_tuned_on.txt"  # in the encoder's folder, with a hash on each line


def text_hash(example: LabelledText) -> str:
    """Return a hash of an example's input, without its label."""
    return hashlib.sha256(ascii((example.text, example.history, example.features)).encode()).hexdigest()[:16]


def read_seen(encoder: Path) -> set[str]:
    return set((encoder / _FILE).read_text().split()) if (encoder / _FILE).is_file() else set()


def write_seen(encoder: Path, hashes: Iterable[str]) -> None:
    if lines := sorted(hashes):
        (encoder / _FILE).write_text("\n".join(lines) + "\n")
