"""Another server's model."""

from typing import Annotated, Literal

from pydantic import (
    PositiveFloat,
    StringConstraints,
)

from app.config.base import QueueConfig, Source


class RemoteConfig(QueueConfig):
    kind: Literal["remote"] = "remote"
    base_url: Annotated[str, StringConstraints(pattern=r"^https?://[^\s@?#]+$")]
    model: Source
    api_key_env: Source | None = None  # the name of a variable that holds its key
    dialect: Literal["vllm", "openai"] = "vllm"  # how it is told to think, and for how long
    timeout_s: PositiveFloat = 120  # of silence

    @property
    def source(self) -> str:
        return self.base_url
