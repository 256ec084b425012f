"""Chooses which replica of a generator gets a request.

The order comes from rendezvous hashing of the request and the replicas' ids. Every ingress replica therefore
makes the same choice on its own, and a replica that comes or goes moves only its own share.
"""

import hashlib
from collections.abc import Mapping

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from app.messages import ChatPrompt, GenerateRequest, TextPrompt

_PREFIX_LENGTH = 512  # characters or tokens


def rank_replicas(request: GenerateRequest, loads: Mapping[str, int], slots: int) -> list[str]:
    """Order the replicas by adapter affinity, then by prompt prefix. Much busier ones go last."""
    adapter = request.target.adapter.digest if request.target.adapter else ""
    # A retry gets another order, or it would reach the replica that has just refused it.
    prefix = repr((adapter, request.cache_salt, _conversation_prefix(request), request.attempt.number))
    has_affinity = adapter and not request.attempt.number
    preferred = max(loads, key=lambda replica: _hash(adapter, replica)) if has_affinity else None
    max_load = min(loads.values()) + max(2, slots // 4) - 1
    return sorted(
        loads,
        key=lambda replica: (min(0, max_load - loads[replica]), replica == preferred, _hash(prefix, replica)),
        reverse=True,
    )


def _conversation_prefix(request: GenerateRequest) -> object:
    """The start of a prompt, which all turns of one conversation share."""
    match request.prompts[0]:
        case ChatPrompt(messages):
            first_user = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
            return [message["content"][:_PREFIX_LENGTH] for message in (messages[0], messages[first_user])]
        case TextPrompt(text):
            return text[:_PREFIX_LENGTH]
        case tokens:
            return tokens[: _PREFIX_LENGTH // 8]


def _hash(key: str, replica: str) -> bytes:
    return hashlib.blake2b(f"{replica} {key}".encode(), digest_size=8).digest()


class AffinityRouter(FIFOMixin, RequestRouter):
    """A Serve request router that prefers the replica likely to have the adapter and the prefix cached."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the replicas in ranks. Serve takes the idlest of the first rank that has a free slot."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request = pending_request.args[0] if pending_request.args else None
        if len(candidate_replicas) < 2 or not isinstance(request, GenerateRequest):
            return [candidate_replicas]
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {key: self.replica_queue_len_cache.get(r.replica_id) or 0 for key, r in replicas.items()}
        best, *rest = rank_replicas(request, loads, candidate_replicas[0].max_ongoing_requests)
        return [[replicas[best]], [replicas[key] for key in rest]]
