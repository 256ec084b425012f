"""Reads a SetFit head from its `model_head.pkl`, without running any code that the pickle names."""

import io
import math
import pickle
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from app.encoders.logits import LogitHead
from app.encoders.native.saved_modules import read_json
from app.errors import LoadError
from app.sources.encoder_adapters import SETFIT_CONFIG, SETFIT_HEAD

_MULTI_LABEL = ("OneVsRestClassifier", "MultiOutputClassifier")


class SetFitHead(NamedTuple):
    """A linear layer that gives a logit for each label."""

    weight: Tensor
    bias: Tensor
    labels: LogitHead
    normalizes: bool  # whether embeddings are normalised first


def read_setfit(folder: Path) -> SetFitHead:
    path, config = folder / SETFIT_HEAD, read_json(folder / SETFIT_CONFIG)
    try:
        weight, bias, classes, multi_label = _as_linear(_InertUnpickler(io.BytesIO(path.read_bytes())).load())
        names = config.get("labels")
        labels = [names[each] if names and not isinstance(each, str) else each for each in classes]
    except LoadError:
        raise
    except Exception as error:  # a damaged pickle fails in many ways
        raise LoadError(f"{path} is damaged, or is not a SetFit head: {error!r:.200}") from error
    head = LogitHead(tuple(map(str, labels)), multi_label)
    return SetFitHead(weight.float(), bias.float(), head, bool(config.get("normalize_embeddings")))


def _as_linear(head: "_Record") -> tuple[Tensor, Tensor, list[Any], bool]:
    """Return a head's weight, bias and classes, and whether each class has a sigmoid of its own."""
    state = head.state
    if head.name == "SetFitHead":
        layer = state["_modules"]["linear"].state["_parameters"]
        weight = _tensor(layer["weight"])
        bias = torch.zeros(len(weight)) if layer["bias"] is None else _tensor(layer["bias"])
        temperature = state["temperature"] + state["eps"]
        return weight / temperature, bias / temperature, list(range(len(weight))), state["multitarget"]
    is_multi_label = head.name in _MULTI_LABEL
    estimators = state["estimators_"] if is_multi_label else [head]
    if others := [each.name for each in estimators if each.name != "LogisticRegression"]:
        raise LoadError(f"The SetFit head is a {others[0]}, and only logistic regressions are served.")
    weight, bias = (
        torch.from_numpy(np.concatenate([each.state[key] for each in estimators]))
        for key in ("coef_", "intercept_")
    )
    if is_multi_label:
        is_multiclass = (
            head.name == "OneVsRestClassifier"
            and state["label_binarizer_"].state["y_type_"] != "multilabel-indicator"
        )
        if is_multiclass or len(weight) != len(estimators):
            raise LoadError(
                f"The SetFit head is a {head.name} whose targets are not a 0 or 1 for each label."
            )
        return weight, bias, list(range(len(weight))), True
    if len(weight) == 1:  # the logit of the second of two classes
        weight, bias = (torch.cat([torch.zeros_like(each), each]) for each in (weight, bias))
    return weight, bias, np.asarray(state["classes_"]).tolist(), False


def _tensor(parameter: "_Record") -> Tensor:
    storage, offset, shape, strides = parameter.arguments[0].arguments[:4]
    loaded = torch.load(io.BytesIO(storage.arguments[0]), map_location="cpu", weights_only=True)
    if math.prod(shape) > len(loaded):
        raise ValueError("a tensor is larger than its storage")
    return torch.empty(0, dtype=loaded.dtype).set_(loaded.untyped(), offset, shape, strides).clone()


class _Record(dict[Any, Any]):
    """Stands in for any class or function in a pickle, and only keeps what it was given."""

    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle._Unpickler):
    """An unpickler of joblib's files, in which an array's bytes follow the object that describes it."""

    stack: list[Any]
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._file = file

    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"name": name})

    def _load_build(self) -> None:
        state = self.stack.pop()
        if not isinstance(built := self.stack[-1], _Record):
            raise ValueError("it sets the state of a class")
        built.state = state
        if built.name == "NumpyArrayWrapper":
            self.stack[-1] = self._read_array(state)

    dispatch[pickle.BUILD[0]] = _load_build  # type: ignore[assignment]

    def _read_array(self, array: dict[str, Any]) -> Any:
        code, order = array["dtype"].arguments[0], array["dtype"].state[1]
        if code.startswith("O"):
            return np.array(_InertUnpickler(self._file).load().state[-1], dtype=object)
        if array.get("numpy_array_alignment_bytes"):
            self._file.read(self._file.read(1)[0])
        dtype = np.dtype(order + code)
        content = self._file.read(math.prod(array["shape"]) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(array["shape"], order=array["order"]).copy()
