"""Which replica of a generator gets a request.

The order is a hash of the request and the replicas' ids, so every ingress replica comes to the same one
without asking, and a replica that comes or goes moves only its own share.
"""

import hashlib
from collections.abc import Mapping

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from app.messages import Chat, GenerateRequest, Text

_PREFIX = 512  # characters or tokens


def preference(request: GenerateRequest, loads: Mapping[str, int], slots: int) -> list[str]:
    """The adapter's home first, then by the prompt's start. A replica well above the idlest comes last."""
    adapter = request.target.adapter.digest if request.target.adapter else ""
    # After a refusal the same order would only meet the same replica.
    prefix = repr((adapter, request.cache_salt, _opening(request), request.attempt))
    home = (
        max(loads, key=lambda replica: _rank(adapter, replica)) if adapter and not request.attempt else None
    )
    crowded = min(loads.values()) + max(2, slots // 4)
    return sorted(
        loads,
        key=lambda replica: (min(0, crowded - 1 - loads[replica]), replica == home, _rank(prefix, replica)),
        reverse=True,
    )


def _opening(request: GenerateRequest) -> object:
    """What the turns of one conversation have in common."""
    match request.prompts[0]:
        case Chat(messages):
            asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
            return [message["content"][:_PREFIX] for message in (messages[0], messages[asked])]
        case Text(text):
            return text[:_PREFIX]
        case tokens:
            return tokens[: _PREFIX // 8]


def _rank(key: str, replica: str) -> bytes:
    return hashlib.blake2b(f"{replica} {key}".encode(), digest_size=8).digest()


class AffinityRouter(FIFOMixin, RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve tries each rank in turn, and takes the idlest of a rank that has a free slot."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request = pending_request.args[0] if pending_request.args else None
        if len(candidate_replicas) < 2 or not isinstance(request, GenerateRequest):
            return [candidate_replicas]
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {key: self.replica_queue_len_cache.get(r.replica_id) or 0 for key, r in replicas.items()}
        best, *rest = preference(request, loads, candidate_replicas[0].max_ongoing_requests)
        return [[replicas[best]], [replicas[key] for key in rest]]
