"""The conversation that `roundhouse chat` holds."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import httpx2

from app.cli.connection import Connection
from app.cli.image_files import image_part
from app.cli.terminal import escape_controls, print_note
from app.errors import InvalidRequest, ModelNotFound, RemoteError


class Conversation:
    """A chat with one model: it keeps the history, and prints each answer as it streams in."""

    def __init__(
        self, server: Connection, model: str | None, system: str | None, options: dict[str, Any]
    ) -> None:
        self._server, self._options = server, options
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._history: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # for the next question
        self.switch_model(model)

    def chat_models(self) -> list[str]:
        """List the names that can answer a chat, starting with the best default."""
        status = self._server.status()
        models: dict[str, Any] = status["models"]
        routers = [name for name, model in models.items() if (model.get("routing") or {}).get("default")]
        names = [
            name
            for base, model in models.items()
            if model.get("kind") in ("generator", "remote")
            for name in (base, *model.get("adapters", ()))
        ]
        encoders = models.keys() - set(names)
        aliases = [name for name, targets in status.get("aliases", {}).items() if not encoders & set(targets)]
        allowed = status.get("allowed_models")  # of a team's key
        versions = [name for name in allowed or () if "@" in name]
        return [name for name in routers + names + aliases + versions if allowed is None or name in allowed]

    def switch_model(self, model: str | None) -> None:
        if not (names := self.chat_models()):
            raise ModelNotFound(f"{self._server.url} has no model that chats. Add a generator to its config.")
        if model and model not in names and "@" not in model:  # the server knows the versions
            raise ModelNotFound(f"No model '{model}' chats here. Choose from {', '.join(names)}.")
        self.model = model or names[0]

    def clear(self) -> None:
        self._history, self._images = [], []

    def attach(self, source: str) -> None:
        """Add an image, by its path or its URL, to the next question."""
        self._images.append(image_part(source))

    def ask(self, question: str) -> None:
        """Send a question and print the answer. An interrupted answer stays in the history."""
        content = [*self._images, {"type": "text", "text": question}] if self._images else question
        message, answer, self._images = {"role": "user", "content": content}, "", []
        messages = [*self._system_messages, *self._history, message]
        body = {"model": self.model, "messages": messages, "stream": True, **self._options}
        try:
            with self._server.stream("POST", "/v1/chat/completions", json=body) as response:
                for text in self._stream_text(response):
                    answer += text
                    print(escape_controls(text), end="", flush=True)
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt is not UTF-8 text. Check the terminal's encoding.") from None
        finally:
            if answer:
                self._history += [message, {"role": "assistant", "content": answer}]
                print(end="" if answer.endswith("\n") else "\n")
        if self._finish_reason == "length":
            print_note("[cut off at the limit of tokens]")
        elif not self._finish_reason:
            raise RemoteError(f"The answer broke off. Check that {self._server.url} is still running.")

    def _stream_text(self, response: httpx2.Response) -> Iterator[str]:
        """Yield the answer's text, and print the route and the reasoning to standard error."""
        self._finish_reason: str | None = None
        in_reasoning = False
        chunks = (json.loads(event.data) for event in httpx2.EventSource(response) if event.data != "[DONE]")
        for index, chunk in enumerate(chunks):
            if "error" in chunk:
                raise RemoteError(chunk["error"]["message"])
            if index == 0 and chunk["model"] != self.model:
                print_note(_describe_route(self.model, chunk["model"], response.headers))
            for choice in chunk["choices"]:
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
                if reasoning := choice["delta"].get("reasoning_content"):
                    print_note(reasoning if in_reasoning else f"[thinking] {reasoning}", end="")
                    in_reasoning = True
                text = choice["delta"].get("content") or ""
                if in_reasoning and (text or self._finish_reason):
                    print_note("\n")
                    in_reasoning = False
                yield text


def _describe_route(requested: str, served: str, headers: Mapping[str, str]) -> str:
    reasons = []
    if label := headers.get("X-Route-Label"):
        reasons.append(f"{unquote(label)}, confidence {headers.get('X-Route-Confidence')}")
    if skipped := headers.get("X-Route-Fallback"):
        reasons.append(f"in place of {skipped}")
    return f"[{requested} -> {served}{': ' if reasons else ''}{'; '.join(reasons)}]"
