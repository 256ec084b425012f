"""Saves a training run as it goes, so that the same command resumes it after an interruption."""

import fcntl
import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from app.errors import ConfigError

SAVE_INTERVAL_S = 60


class Checkpoints(TrainerCallback):
    """The checkpoints of one run. They are in a hidden folder beside its output, until that is written."""

    def __init__(self, out: Path, run: str) -> None:
        """`run` is a fingerprint of all that decides the weights."""
        self.folder = out.with_name(f".{out.name}.checkpoints") / run
        self.is_interrupted = False
        self._saved_at = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs from writing the same output. The checkpoints are deleted if the block succeeds."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.folder.parent, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError("Another training run has the same --out. Choose another folder.") from None
            try:
                yield
                shutil.rmtree(self.folder)
            finally:
                for folder in (self.folder, self.folder.parent):
                    with suppress(OSError):  # unless it is empty
                        folder.rmdir()
        finally:
            os.close(lock)

    def others(self) -> list[Path]:
        """Return the folders of interrupted runs with other rows or options."""
        return sorted({each.parent for each in self.folder.parent.glob("*/checkpoint-*")} - {self.folder})

    def latest(self) -> tuple[int, str | None]:
        """Return the step and the folder of the last whole checkpoint. Trainer writes its state last."""
        found: list[tuple[int, str | None]] = [(0, None)]
        for state in self.folder.glob("checkpoint-*/trainer_state.json"):
            with suppress(ValueError):
                found.append((json.loads(state.read_bytes())["global_step"], str(state.parent)))
        return max(found, key=lambda each: each[0])

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Make Ctrl-C, SIGTERM or a hangup save and stop after the step. A second one stops at once."""

        def interrupt(*_: object) -> None:
            if self.is_interrupted:
                raise KeyboardInterrupt
            self.is_interrupted = True

        is_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
        handled = [each for each in signals if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
        previous = {each: signal.signal(each, interrupt) for each in handled}
        try:
            yield
        finally:
            for each, handler in previous.items():
                signal.signal(each, handler)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_training_stop |= self.is_interrupted
        if self.is_interrupted or time.monotonic() - self._saved_at >= SAVE_INTERVAL_S:
            control.should_save, self._saved_at = True, time.monotonic()
