"""Forwards generation to another server that speaks OpenAI's protocol."""

import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from app.config import RemoteConfig
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch, ModelUnavailable, RemoteError
from app.messages import ChatPrompt, Delta, GenerateRequest, ModelInfo, Started
from app.remote import chunks
from app.remote.bodies import translate
from app.text.turns import cut_points, resume_at

_MAX_LINE_BYTES = 2**23  # an echoed prompt with its log probabilities arrives as one line
# These are about our credentials for the other server. Passed on, they would blame the client's own key.
_CREDENTIAL_STATUSES = (401, 403, 407)
_TOO_LONG = re.compile("context.(length|size|window)|too long", re.IGNORECASE)  # servers share no code for it


class RemoteModel:
    """A model on another server, with the same `generate` method as a local engine."""

    def __init__(self, name: str, config: RemoteConfig) -> None:
        self.info = ModelInfo(fingerprint="", device="remote", dtype="", runtime="remote", max_length=0)
        self._name, self._config = name, config
        self._key = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else None
        if self._key == "":
            raise LoadError(f"`api_key_env` names {config.api_key_env}, which is not set for this replica.")
        # aiohttp's own `trust_env` would also send any password that `.netrc` has for the host.
        url = urlsplit(config.base_url)
        self._proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
        self._session: aiohttp.ClientSession | None = None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        request.target.check_name(self._name)
        if request.target.fingerprint:
            raise ModelIdentityMismatch(f"Model '{self._name}' is remote, so its weights cannot be pinned.")
        route, body = translate(request, self._config)
        waits_for_reply = request.asks_for_steering or request.drops_old_turns  # `Started` tells of both
        if not waits_for_reply:
            yield Started("", 0, 0)
        try:
            async with AsyncExitStack() as stack:
                response, is_cut = await self._post_what_fits(stack, request, route, body)
                if waits_for_reply:
                    steering = (
                        self._confirmed_steering(request, response) if request.asks_for_steering else ""
                    )
                    yield Started("", 0, 0, steering=steering, truncated=int(is_cut))
                received = await stack.enter_async_context(aclosing(self._chunks(response)))
                async for delta in self._deltas(received, len(request.prompts) * request.n):
                    yield delta
        except TimeoutError:
            message = f"The server of '{self._name}' was silent for {self._config.timeout_s:g} s."
            raise RemoteError(message, status=504, code="remote_timeout") from None
        except aiohttp.ClientError as error:
            raise ModelUnavailable(f"The server of '{self._name}' cannot be reached: {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RemoteError(f"The server of '{self._name}' does not speak OpenAI's protocol.") from error

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _deltas(self, received: AsyncIterator[chunks.JsonObject], choices: int) -> AsyncIterator[Delta]:
        """Yield the deltas. It holds the last one back, to attach the usage that follows it."""
        unfinished, last, totals = set(range(choices)), None, None
        async for chunk in received:
            totals = chunks.parse_usage(chunk["usage"]) if chunk.get("usage") else totals
            for delta in chunks.parse_deltas(chunk):
                if delta.choice not in unfinished:
                    continue
                if delta.finish_reason:
                    unfinished.remove(delta.choice)
                if not unfinished:
                    last = delta
                elif delta != Delta("", [], choice=delta.choice):
                    yield delta
        if last is None:
            raise RemoteError(
                f"The server of '{self._name}' ended its stream before the answer was complete."
            )
        yield replace(last, totals=totals)

    def _confirmed_steering(self, request: GenerateRequest, response: aiohttp.ClientResponse) -> str:
        """Return the reply's `X-Steering`. A server that sends none has passed over the parameter."""
        steering = response.headers.get("X-Steering", "")
        if not re.fullmatch(r"[ -~]+", steering):
            message = (
                f"The server of '{self._name}' does not steer. Leave out 'steering', or ask a local model."
            )
            raise InvalidRequest(message, "steering")
        request.target.check_steering(steering)
        return steering

    async def _post_what_fits(
        self, stack: AsyncExitStack, request: GenerateRequest, route: str, body: dict[str, Any]
    ) -> tuple[aiohttp.ClientResponse, bool]:
        """Send a request. Return the reply, and whether old turns were dropped to get one.

        Only the other server can count its tokens, so each refusal costs a quarter of the remaining turns.
        """
        chat = request.prompt
        starts = all_starts = (
            cut_points(chat) if request.drops_old_turns and isinstance(chat, ChatPrompt) else []
        )
        while True:
            try:
                return await stack.enter_async_context(self._post(route, body)), starts != all_starts
            except RemoteError as error:
                is_too_long = error.status in (400, 413) and _TOO_LONG.search(f"{error.code} {error.message}")
                if not (is_too_long and starts and isinstance(chat, ChatPrompt)):
                    raise
            start, *starts = starts[len(starts) // 4 :]
            _, body = translate(replace(request, prompt=resume_at(chat, start)), self._config)

    @asynccontextmanager
    async def _post(self, route: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = self._config.timeout_s
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(connect=timeout, sock_read=timeout),
            read_bufsize=_MAX_LINE_BYTES,
        )
        url = f"{self._config.base_url.rstrip('/')}/{route}"
        async with self._session.post(url, json=body, allow_redirects=False, proxy=self._proxy) as response:
            if response.status != 200:
                text = (await response.content.read(2**16)).decode(errors="replace")
                is_ours_to_fix = response.status < 400 or response.status in _CREDENTIAL_STATUSES
                error = self._remote_error(text, 502 if is_ours_to_fix else response.status)
                retry_after = response.headers.get("Retry-After", "")
                if re.fullmatch(r"[\w ,:]{1,40}", retry_after, re.ASCII):
                    error.retry_after = retry_after
                raise error
            yield response

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[chunks.JsonObject, None]:
        async for line in response.content:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                if (chunk := json.loads(data)).get("error"):
                    raise self._remote_error(data.decode(), 502)
                yield chunk

    def _remote_error(self, text: str, status: int) -> RemoteError:
        """Return the other server's error as ours, with the API key redacted."""
        details: dict[str, Any] = {}
        with suppress(LookupError, TypeError, ValueError):
            details = dict(json.loads(text)["error"])
        message = str(details.get("message") or text)
        message = message.replace(self._key, "[its key]") if self._key else message
        code = str(details.get("code") or "remote_error")
        return RemoteError(
            f"The server of '{self._name}' said: {message[:2000]}", details.get("param"), status, code
        )
