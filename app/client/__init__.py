"""The generator in your own process, behind the OpenAI SDK. It starts no Ray and opens no port."""

from app.client.local import LocalClient
from app.client.shared import get_client

__all__ = ["LocalClient", "get_client"]
