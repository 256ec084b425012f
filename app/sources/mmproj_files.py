"""Finds the `mmproj` file, which has the vision tower, of a GGUF model among the files beside it."""

import re
from collections.abc import Iterable

# What the files of one model differ in: the word itself, a quantisation, and the number of a part.
_NOT_THE_NAME = re.compile(
    r"(?<![a-z0-9])(mmproj|model|gguf|ud|i1|i?q\d(_[a-z0-9]+)*|b?fp?(16|32)|mxfp4\w*|\d{5}-of-\d{5})(?![a-z0-9])"
)
_PREFERENCE = ("f16", "f32", "q8_0")


def find_mmproj(model: str, beside: Iterable[str]) -> str | None:
    """Return the name of a model's `mmproj` file, given the names of the files in its folder.

    That is one named after the model. One named after none, such as `mmproj-F16.gguf`, counts only if the
    folder holds no other model, as it might be that one's.
    """
    files = sorted(name for name in beside if name.endswith(".gguf"))
    projectors = [name for name in files if "mmproj" in name.lower()]
    own = _model_name(model)
    found = [name for name in projectors if _model_name(name) == own and own]
    if not found and all(_model_name(name) == own for name in files if name not in projectors):
        found = [name for name in projectors if not _model_name(name)]
    return None if model in projectors else min(found, key=_rank, default=None)


def _model_name(file: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", _NOT_THE_NAME.sub("", file.lower())))


def _rank(file: str) -> int:
    return next((rank for rank, kind in enumerate(_PREFERENCE) if kind in file.lower()), len(_PREFERENCE))
