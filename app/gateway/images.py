"""Checks a chat's images against its model's limits, and fetches those that are given by their address."""

import asyncio
from dataclasses import replace

import aiohttp
from yarl import URL

from app.config import ImagesConfig
from app.errors import InvalidRequest
from app.messages import ChatPrompt

FETCH_TIMEOUT_S = 10.0  # for all images of a request
MAX_REDIRECTS = 5


async def fetch_images(chat: ChatPrompt, limits: ImagesConfig, max_mib: float) -> ChatPrompt:
    """Return a chat that has the file of each image. Those that are fetched may have `max_mib` in all."""
    if (count := len(chat.shown_images())) > limits.max_per_request:
        message = f"The request has {count} images, and `images.max_per_request` is {limits.max_per_request}."
        raise InvalidRequest(message, "messages")
    linked = {marker: image for marker, image in chat.images.items() if not image.is_inline}
    if not linked:
        return chat
    fetcher = _Fetcher(limits.allowed_hosts, max_mib)
    urls = {marker: fetcher.allowed(image.url) for marker, image in linked.items()}
    try:
        # Without decompression, the size that is counted is the size that is kept.
        session = aiohttp.ClientSession(
            auto_decompress=False,
            headers={"Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.timeout(FETCH_TIMEOUT_S), asyncio.TaskGroup() as group:
            files = {marker: group.create_task(fetcher.fetch(session, url)) for marker, url in urls.items()}
    except TimeoutError:
        raise InvalidRequest(
            f"The images were not fetched within {FETCH_TIMEOUT_S:g} s.", "messages"
        ) from None
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    fetched = {marker: replace(image, fetched=files[marker].result()) for marker, image in linked.items()}
    return replace(chat, images=chat.images | fetched)


class _Fetcher:
    """Downloads the images of one request, from the allowed hosts alone."""

    def __init__(self, hosts: list[str], max_mib: float) -> None:
        self._hosts, self._max_mib, self._size = hosts, max_mib, 0

    def allowed(self, address: str, base: URL | None = None) -> URL:
        """Parse an address as the HTTP client will, and raise unless it may be fetched."""
        try:
            url = base.join(URL(address)) if base else URL(address)
            host = url.host_port_subcomponent or ""  # with the port, unless that is the scheme's usual one
        except ValueError:
            url, host = URL(), ""
        if url.scheme not in ("http", "https") or not host:
            raise InvalidRequest("An image's URL must begin with data:, http:// or https://.", "messages")
        if host not in self._hosts and f"{host}:{url.port}" not in self._hosts:
            raise InvalidRequest(
                f"An image {'was redirected to' if base else 'is on'} {host[:200]!r}, which is not in this "
                "model's `images.allowed_hosts`. Send it inline, as a data URL.",
                "messages",
            )
        return url

    async def fetch(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        try:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._read(response)
                    if response.status // 100 != 3 or "Location" not in response.headers:
                        raise InvalidRequest(
                            f"{url.host} answered {response.status} for an image.", "messages"
                        )
                    url = self.allowed(response.headers["Location"], url)
        except (aiohttp.ClientError, ValueError) as error:
            raise InvalidRequest(
                f"Cannot fetch an image from {url.host}: {type(error).__name__}.", "messages"
            ) from None
        raise InvalidRequest(f"An image was redirected over {MAX_REDIRECTS} times.", "messages")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        data = bytearray()
        async for chunk in response.content.iter_any():
            self._size += len(chunk)
            if self._size > self._max_mib * 2**20:
                raise InvalidRequest(f"The images are over the limit of {self._max_mib:g} MiB.", "messages")
            data += chunk
        return bytes(data)
