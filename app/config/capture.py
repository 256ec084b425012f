"""The configs of captured traffic."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from app.config.base import Section, expand_switch


class CaptureLimits(Section):
    """How much of one name's traffic is kept without feedback. As much again is kept with it."""

    max_rows: PositiveInt = 10_000
    max_mib: PositiveFloat = 256

    def is_exceeded(self, rows: int, size: float) -> bool:
        return rows > self.max_rows or size > self.max_mib * 2**20


class CaptureConfig(CaptureLimits):
    """Which of a model's chats are kept, apart from those that ask for it with `store`."""

    rate: Annotated[float, Field(ge=0, le=1)] = 1.0


CaptureSwitch = Annotated[CaptureConfig | None, BeforeValidator(expand_switch)]
