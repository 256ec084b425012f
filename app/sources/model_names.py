"""Tells from two names whether they are of one model, such as an original and its quantised copy."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

# The first word that describes a copy's format. It and all that follows say nothing about the model.
_FORMAT = re.compile(
    r"[-_. ](gguf|ggml|awq|gptq\w*|autoround|hqq|exl\d|mlx|bnb|unsloth|quant\w*|qat|imat\w*|i1|ud|hf"
    r"|safetensors|sharded|[it]?q\d\w*|(b?f|fp|nf|int|nvfp|mxfp|b?float)\d+|w\d+a(fp)?\d+|\d+-?bits?|[\d.]+bpw)"
    r"([-_. ].*)?$"
)
_SIZE = re.compile(r"\d[bm](?![a-z])")
_CACHED_REPOSITORY = re.compile(r"models--(.+?)--([^/]+)/snapshots/[^/]+/?$")
_TUNED = {"instruct", "it", "chat", "inst", "instruction"}
_VARIANTS = {"coder", "code", "math", "thinking", "reasoning", "distill", "guard"}
# `outputs/merged` has the form of a hub id, but is a folder on the machine that trained an adapter.
_FOLDERS = re.compile(r"(base|model|output|out|run|checkpoint|ckpt|data|merged|final|save|weight|pretrain).*")


@dataclass(frozen=True)
class ModelName:
    """What a hub id or a path says about a model, in lower case and without its format."""

    owner: str  # empty for a path
    spellings: tuple[str, ...]  # the first is the whole name

    @classmethod
    def parse(cls, source: str, is_local: bool = False) -> Self:
        source = source.lower().replace("\\", "/").replace("___", ".")
        if cached := _CACHED_REPOSITORY.search(source):
            source, is_local = f"{cached[1]}/{cached[2]}", False
        hub_id = None if is_local else re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(?::(.+))?", source)
        if hub_id and not _FOLDERS.fullmatch(hub_id[1]):
            owner, names = hub_id[1], [hub_id[2], PurePosixPath(hub_id[3] or hub_id[2]).name]
        else:
            path = PurePosixPath(source)
            has_own_name = path.suffix != ".gguf" or _SIZE.search(path.name)
            owner, names = "", [path.name if has_own_name else path.parent.name]
        names = [_FORMAT.sub("", name) for name in names]
        # Copies often begin with the original's owner, as in `google_gemma-3-1b-it`.
        bare = [re.sub(r"^([a-z-]+(_|--|\.)[-_]*)?(meta-)?(?=[a-z]{3})", "", name) for name in names]
        return cls(owner, (*names, *bare))

    @property
    def is_descriptive(self) -> bool:
        """Whether it names a certain model, unlike a folder that is called `base`."""
        return bool(self.owner or _SIZE.search(self.spellings[0]))

    def matches(self, other: "ModelName") -> bool | None:
        """Whether both are names of one model, or None if they do not tell."""
        if (self.is_descriptive or other.is_descriptive) and self._keys(other.owner) & other._keys(
            self.owner
        ):
            return True
        if not (self.is_descriptive and other.is_descriptive):
            return None
        if self.owner and other.owner:
            return False
        # People name their folders freely, so only a contradiction counts.
        (kind, numbers), (other_kind, other_numbers) = self._traits(), other._traits()
        return (
            None if kind == other_kind and (numbers <= other_numbers or other_numbers <= numbers) else False
        )

    def _keys(self, prefix: str) -> set[str]:
        keys = {re.sub(r"[\W_]", "", each) for each in self.spellings}
        return keys | {key.removeprefix(re.sub(r"[\W_]", "", prefix)) for key in keys}

    def _traits(self) -> tuple[set[str], set[str]]:
        """Return the words that tell a family's models apart, and the numbers in the name."""
        words = set(re.findall(r"[a-z]+", name := self.spellings[0]))
        kind = words & _VARIANTS | ({"instruct"} if words & _TUNED else set())
        return kind, set(re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d)[-_](?=\d[-_])", ".", name)))
