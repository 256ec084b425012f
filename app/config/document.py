"""Reads a Serve config file as plain YAML, without importing Ray."""

import os
from pathlib import Path
from typing import Any

import yaml

from app import defaults
from app.errors import ConfigError

BUILDER = "app.main:build"
_DEFAULT_CONFIG = Path(defaults.__file__).with_name("serve_config.yaml")


def read_document(path: Path | None) -> tuple[dict[str, Any], str]:
    """Return a config file's content, and the title that messages call it by.

    Without a path, this reads `serve_config.yaml` in the working folder, or else the default config.
    """
    if path is None and not os.path.lexists(_DEFAULT_CONFIG.name):
        return _resolve_packaged_paths(_read_yaml(_DEFAULT_CONFIG)), "The default config"
    path = path or Path(_DEFAULT_CONFIG.name)
    return _read_yaml(path), str(path)


def invalid(title: str | Path, problems: list[str]) -> ConfigError:
    """Build the error for an invalid config, with one line for each problem."""
    return ConfigError("\n  ".join([f"{title} is not valid:", *problems]))


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys. PyYAML keeps the last, which would silently drop a model."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return node


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # a date such as 2024-13-45 raises ValueError
        raise invalid(path, [" ".join(str(error).split())]) from None
    if not isinstance(document, dict):
        raise invalid(path, ["it must be a mapping with the key 'applications'"])
    return document


def _resolve_packaged_paths(value: Any) -> Any:
    """Point the relative paths of the default config, or of a part of it, at the files in the package."""
    if isinstance(value, dict):
        return {key: _resolve_packaged_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_packaged_paths(item) for item in value]
    return str(_DEFAULT_CONFIG.parent / value) if isinstance(value, str) and value.startswith("./") else value
