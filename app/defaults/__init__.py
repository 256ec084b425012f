"""The configs and demos that ship in the package.

In a checkout, the default config and the demos are links to those at its root. A wheel holds their content.
"""

from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
CONFIG = FOLDER / "serve_config.yaml"
STARTER = FOLDER / "starter.yaml"  # it names no path, so that it can be served from any folder


def anchored(value: Any) -> Any:
    """The default config, or a part of it, with its relative paths leading into the package."""
    if isinstance(value, dict):
        return {key: anchored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [anchored(item) for item in value]
    return str(FOLDER / value) if isinstance(value, str) and value.startswith("./") else value
