"""Saves responses, and fills in what a later request only refers to."""

import logging
from dataclasses import dataclass
from typing import Annotated

import pydantic_core
from fastapi import Depends
from pydantic import TypeAdapter

from app.errors import InvalidRequest, ModelUnavailable, NotFound
from app.http.generation.response import JsonDict
from app.http.inputs import GatewayDep
from app.http.responses.items import ConversationItem, ItemReference
from app.http.responses.request import ResponsesRequest
from app.protocol.fields import MAX_MESSAGES
from app.registry.context import current_request
from app.registry.responses import StoredResponse
from app.registry.storage import ResponseClient

logger = logging.getLogger(__name__)
_ITEMS = TypeAdapter(list[ConversationItem])
_WHY_MISSING = (
    "It has expired, was not stored, or belongs to another key. Send the whole conversation as 'input'."
)


@dataclass(frozen=True)
class ResponseHistory:
    """The stored responses that one caller may see."""

    store: ResponseClient
    owner: str
    enabled: bool

    async def conversation(self, body: ResponsesRequest) -> list[ConversationItem]:
        """Return a request's whole conversation: that of its previous response, and then its own input."""
        earlier: list[ConversationItem] = []
        if body.previous_response_id:
            stored = await self.store.get(self.owner, body.previous_response_id)
            if stored is None:
                message = f"There is no response {body.previous_response_id!r}. {_WHY_MISSING}"
                raise InvalidRequest(message, "previous_response_id")
            earlier = _ITEMS.validate_json(stored.input_items) + _parse(list(stored.output_items.values()))
        conversation = earlier + await self._dereference(body.input_items)
        if len(conversation) > MAX_MESSAGES:
            raise InvalidRequest(f"The conversation is over the limit of {MAX_MESSAGES} items.", "input")
        return conversation

    async def get(self, response_id: str) -> StoredResponse:
        if stored := await self.store.get(self.owner, response_id):
            return stored
        raise NotFound(f"There is no response {response_id[:100]!r}.")

    async def delete(self, response_id: str) -> None:
        if not await self.store.delete(self.owner, response_id):
            raise NotFound(f"There is no response {response_id[:100]!r}.")

    async def save(self, conversation: list[ConversationItem], response: JsonDict) -> bool:
        """Store a response, and return whether that worked. The client gets its answer either way."""
        stored = StoredResponse(
            response["id"],
            pydantic_core.to_json(response),
            _ITEMS.dump_json(conversation, by_alias=True, exclude_none=True),
            {item["id"]: pydantic_core.to_json(item) for item in response["output"]},
        )
        try:
            return await self.store.put(self.owner, stored)
        except ModelUnavailable as error:
            logger.warning("A response was not stored: %s", error.message)
            return False

    async def _dereference(self, items: list[ConversationItem | ItemReference]) -> list[ConversationItem]:
        ids = [item.id for item in items if isinstance(item, ItemReference)]
        if len(set(ids)) < len(ids):  # or a small request could expand without bound
            raise InvalidRequest("'input' refers to the same item twice.", "input")
        found = await self.store.get_items(self.owner, ids) if ids else {}
        if missing := [item_id for item_id in ids if item_id not in found]:
            raise InvalidRequest(f"There is no item {missing[0]!r}. {_WHY_MISSING}", "input")
        by_id = dict(zip(found, _parse(list(found.values())), strict=True))
        return [by_id[item.id] if isinstance(item, ItemReference) else item for item in items]


def _parse(items: list[bytes]) -> list[ConversationItem]:
    return _ITEMS.validate_json(b"[" + b",".join(items) + b"]")


async def _get_history(gateway: GatewayDep) -> ResponseHistory:
    return ResponseHistory(
        gateway.storage.responses, current_request().caller.id, bool(gateway.config.response_store)
    )


HistoryDep = Annotated[ResponseHistory, Depends(_get_history)]
