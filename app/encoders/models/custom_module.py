"""Builds the user's own torch module from a factory, loads its checkpoint and fingerprints it."""

import copy
import hashlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from app.config import CustomModuleConfig
from app.encoders.models.files import describe_error
from app.encoders.models.state_dict import StateDict, read_state
from app.errors import LoadError
from app.sources import fingerprint


def build_module(config: CustomModuleConfig) -> tuple[torch.nn.Module, str]:
    """Return the module, on the CPU and in eval mode, and a fingerprint of its weights, args and code."""
    with _as_load_error(f"`factory: {config.factory}` cannot be imported"):
        factory = _import_factory(config.factory or "")
    with _as_load_error(f"`factory: {config.factory}` failed"):
        module = factory(**copy.deepcopy(config.factory_args))
        if not isinstance(module, torch.nn.Module):
            raise LoadError(
                f"`factory: {config.factory}` gave a {type(module).__name__}, not a torch module."
            )
        module.cpu().eval()
    if config.checkpoint:
        path = Path(config.checkpoint).expanduser().absolute()
        with _as_load_error(f"The checkpoint {path} cannot be loaded"):
            _load_state_dict(submodule(module, config.checkpoint_prefix), read_state(path), config)
    with _as_load_error(f"The module of `factory: {config.factory}` cannot be fingerprinted"):
        arguments = json.dumps(config.factory_args, sort_keys=True, default=str)
        return module, fingerprint(_source_files(factory), config.factory, arguments, _weights_digest(module))


def submodule(module: torch.nn.Module, prefix: str | None) -> torch.nn.Module:
    """Return the submodule that `checkpoint_prefix` names, or the module itself for no prefix."""
    try:
        return module.get_submodule((prefix or "").removesuffix("."))
    except AttributeError:
        children = [name for name, _ in module.named_children()]
        raise LoadError(
            f"`checkpoint_prefix: {prefix}` names no submodule. The top ones are {children}."
        ) from None


@contextmanager
def _as_load_error(prefix: str) -> Iterator[None]:
    """Turn any failure of the user's code into a LoadError whose message starts with `prefix`."""
    try:
        yield
    except LoadError:
        raise
    except (Exception, SystemExit) as error:  # a training script may well exit when it is imported
        raise LoadError(f"{prefix}: {describe_error(error)}") from error


def _import_factory(name: str) -> Callable[..., object]:
    # The working directory goes last, so that no file in it shadows a package. It stays on the path,
    # because the module may import more when it runs.
    if (cwd := str(Path.cwd())) not in sys.path:
        sys.path.append(cwd)
    factory: Callable[..., object] = pkgutil.resolve_name(name)
    return factory


def _load_state_dict(module: torch.nn.Module, state: StateDict, config: CustomModuleConfig) -> None:
    expected = module.state_dict()
    problems = []
    if missing := _unlisted(expected.keys() - state.keys(), config.missing_keys):
        problems.append(f"It lacks {missing}, which `missing_keys` does not list.")
    if unexpected := _unlisted(state.keys() - expected.keys(), config.unexpected_keys):
        problems.append(f"It also has {unexpected}, which `unexpected_keys` does not list.")
    shared = [key for key in expected if key in state]
    if not shared:
        problems.append("None of its keys is the module's: is `checkpoint_prefix` right?")
    for key in shared:
        if state[key].dtype == torch.int8 and expected[key].is_floating_point():
            problems.append(f"'{key}' is int8, which needs `quantized: true` and '{key}._scale' in the file.")
            break
    if problems:
        raise LoadError(f"The checkpoint {config.checkpoint} does not fit the module. {' '.join(problems)}")
    module.load_state_dict(state, strict=False)


def _unlisted(keys: Iterable[str], patterns: list[str]) -> str:
    """Return the keys that match no pattern, as a short list for an error message."""
    names = sorted(key for key in keys if not any(fnmatchcase(key, pattern) for pattern in patterns))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _source_files(factory: object) -> list[Path]:
    file = getattr(inspect.getmodule(factory), "__file__", None)
    return [Path(file)] if file else []


def _weights_digest(module: torch.nn.Module) -> str:
    """Hash every tensor that the module holds, even those that a state dict leaves out."""
    attributes = {
        f"{path}.{name}": value for path, part in module.named_modules() for name, value in vars(part).items()
    }
    digest = hashlib.sha256()
    for name, value in sorted((attributes | dict(module.named_buffers()) | module.state_dict()).items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(value.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
