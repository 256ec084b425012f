"""The base classes and field types that the sections of the config share."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    model_validator,
)

# The names of the two deployments that serve no model.
INGRESS = "ingress"
REGISTRY = "registry"
ON_ANOTHER_HOST = "on another host"  # a validation context, for a config whose paths are not this host's


def _check_home_exists(source: str, info: ValidationInfo) -> str:
    try:
        if info.context != ON_ANOTHER_HOST:
            Path(source).expanduser()
    except RuntimeError:
        raise ValueError(f"{source!r} is in the home of no user. For your own, begin with '~/'") from None
    return source


# Names are used in URLs, headers and Ray's actor names.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._:/-]{0,127}$"
NAME_RULE = "up to 128 letters, digits and . _ - : /, and starts with a letter or a digit"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
# What a request, an alias or a route may ask for: a name, or one version of an adapter, as in `sql@2`.
TARGET_PATTERN = NAME_PATTERN.removesuffix("$") + r"(@(0|[1-9][0-9]{0,8}))?$"
TargetName = Annotated[str, StringConstraints(pattern=TARGET_PATTERN)]
Source = Annotated[str, StringConstraints(min_length=1), AfterValidator(_check_home_exists)]
Device = Literal["auto", "cpu", "cuda", "mps"]
Dtype = Literal["auto", "float32", "float16", "bfloat16"]
SystemPrompt = Annotated[str, StringConstraints(max_length=2**16)]
MAX_STEERING_SCALE = 1000
SteeringScales = Annotated[
    dict[Name, Annotated[float, Field(ge=-MAX_STEERING_SCALE, le=MAX_STEERING_SCALE)]], Field(max_length=1024)
]


def unversioned(target: str) -> str:
    """Return a target's name without any version."""
    return target.partition("@")[0]


def expand_switch(value: Any) -> Any:
    """Accept `true` for a section with its defaults, and `false` for none."""
    return {True: {}, False: None}[value] if isinstance(value, bool) else value


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


class Section(BaseModel):
    """The base of every config section. It is frozen and strictly typed, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            problems = [
                f"unknown key '{key}' (did you mean '{nearest(str(key), cls.model_fields)}'?)"
                for key in data
                if key not in cls.model_fields
            ]
            if problems:
                raise ValueError("; ".join(problems))
        return data


class QueueConfig(Section):
    """The keys that every model has, local or remote: whether and how long its requests may queue."""

    queue: bool = True
    max_queue_wait_s: NonNegativeFloat = 30
    cold_start_timeout_s: NonNegativeFloat = 300

    @property
    def sources(self) -> dict[str, str]:
        """Every folder or hub id that the model needs, by the path of the config key that names it."""
        return {}

    @property
    def role(self) -> str:
        """The model's kind as requests see it: a remote model counts as a generator."""
        kind: str = self.model_dump(include={"kind"})["kind"]
        return "generator" if kind == "remote" else kind


class BackendConfig(QueueConfig):
    """The keys of every model that we load ourselves: where its weights are, and how to run them."""

    source: Source
    revision: str | None = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    arithmetic: Literal["exact", "fast"] = "fast"
    threads: PositiveInt | None = None
    trust_remote_code: bool = False

    @property
    def sources(self) -> dict[str, str]:
        return {"source": self.source}


class SamplingConfig(Section):
    """Default sampling parameters, used where a request leaves them out."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The parameters that are set, by name."""
        return self.model_dump(exclude_none=True)
