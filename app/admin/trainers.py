"""What a reinforcement learning trainer asks of the server between its steps."""

import asyncio
import time

from app.admin.service import AdminService, Reply
from app.errors import Conflict, ModelNotFound, ModelUnavailable
from app.registry.catalog import PauseMode
from app.registry.changes import ResetPrefixCache, SetPause
from app.registry.context import current_request

_NO_LIMIT = 2**31 - 1
_POLL_PERIOD_S = 0.1
_STOP_TIMEOUT_S = 10  # a generation stops at its next delta, which a long prompt or a slow client delays


class Trainers(AdminService):
    """Describes, pauses and resumes generators. Without a name, a change applies to all of them."""

    def server_info(self, model: str | None) -> Reply:
        """Describe a generator, by default the first, with the keys of vLLM's config that trainers read."""
        name = self._generators(model)[0]
        config, info = self._view.config.generators[name], self._view.info(name)
        if info is None:
            raise ModelUnavailable(f"Model '{name}' has not been loaded yet.")
        return {
            "model_config": {
                "model": config.source,
                "served_model_name": name,
                "dtype": f"torch.{info.dtype}",
                "max_model_len": info.max_length,
                "quantization": config.quantization,
                "logprobs_mode": config.logprobs_mode,
                "return_sampling_mask": False,
            },
            "lora_config": {"max_lora_rank": _NO_LIMIT, "max_loras": _NO_LIMIT},
            # TRL takes more to mean that a loaded adapter reaches only one replica. Here it reaches all.
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }

    def is_paused(self, model: str | None) -> bool:
        return any(self._view.states[name].pause for name in self._generators(model))

    async def pause(self, model: str | None, mode: PauseMode, timeout_s: float) -> Reply:
        """Start no more generations, and return once the running ones have stopped or finished."""
        names = self._generators(model)
        await self._registry.change(SetPause(names, mode, timeout_s))
        deadline = time.monotonic() + (timeout_s if mode == "wait" else _STOP_TIMEOUT_S)
        while (running := self._running(names)) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_PERIOD_S)
            await self._registry.refresh()
        if mode == "wait":
            if running or not self._paused(names):
                await self.resume(model)
                raise Conflict("The pause ended before the running requests did. Give a longer 'timeout_s'.")
            await self._registry.change(SetPause(names, mode, timeout_s))  # its time starts only now
        warning = f"{running} of the requests have not stopped yet." if running else None
        return self._changed({"status": "paused"}, warning)

    async def resume(self, model: str | None) -> Reply:
        return await self.apply(SetPause(self._generators(model), None), {"status": "resumed"})

    async def reset_prefix_cache(self, model: str | None) -> Reply:
        return await self.apply(ResetPrefixCache(self._generators(model)), {"success": True})

    def _paused(self, names: tuple[str, ...]) -> list[str]:
        return [name for name, state in self._view.states.items() if state.pause and name in names]

    def _running(self, names: tuple[str, ...]) -> int:
        """Count the requests that some generators run for any ingress replica, while they are paused."""
        own = self._gateway.request_counts()
        return sum(self._view.total_requests(name, own)[0] for name in self._paused(names))

    def _generators(self, model: str | None) -> tuple[str, ...]:
        """Return the generator `model`, or else all that the caller may use."""
        known = list(filter(current_request().caller.may_use, self._view.config.generators))
        if not (names := tuple(name for name in known if model in (None, name))):
            wanted = f"no generator {model[:200]!r}" if model else "no generator"
            raise ModelNotFound(f"There is {wanted}. The generators are: {known}.", "model")
        return names
