"""The turns of a chat, with each answer shown as it arrives."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from openai import Stream
from openai.types.chat import ChatCompletionChunk

from app.cli.connection import Connection
from app.cli.terminal import harmless, note
from app.errors import InvalidRequest, ModelNotFound, RemoteError


class Conversation:
    def __init__(
        self, server: Connection, model: str | None, system: str | None, options: dict[str, Any]
    ) -> None:
        self._server, self._options = server, options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self.switch(model)

    def models(self) -> list[str]:
        """All that may answer a chat, the likeliest to be meant first."""
        status = self._server.status()
        models: dict[str, Any] = status["models"]
        routers = [name for name, model in models.items() if (model.get("routing") or {}).get("default")]
        names = [
            name
            for base, model in models.items()
            if model.get("kind") in ("generator", "remote")
            for name in (base, *model.get("adapters", ()))
        ]
        aliases = [name for name, targets in status.get("aliases", {}).items() if set(targets) <= set(names)]
        return routers + names + aliases

    def switch(self, model: str | None) -> None:
        if not (names := self.models()):
            raise ModelNotFound(f"{self._server.url} has no model that chats. Add a generator to its config.")
        if model and model not in names:
            raise ModelNotFound(f"No model '{model}' chats here. Choose from {', '.join(names)}.")
        self.model = model or names[0]

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> None:
        """An answer that is interrupted stays in the conversation as far as it came."""
        asked, answer = {"role": "user", "content": question}, ""
        try:
            with self._server.explained(), self._request(asked) as stream:
                for text in self._pieces(stream):
                    answer += text
                    print(harmless(text), end="", flush=True)
        finally:
            if answer:
                self._turns += [asked, {"role": "assistant", "content": answer}]
                print(end="" if answer.endswith("\n") else "\n")
        if self._finish == "length":
            note("[cut off at the limit of tokens]")
        elif not self._finish:
            raise RemoteError(f"The answer broke off. Check that {self._server.url} is still running.")

    def _request(self, asked: dict[str, str]) -> Stream[ChatCompletionChunk]:
        messages: list[Any] = [*self._opening, *self._turns, asked]
        try:
            stream: Stream[ChatCompletionChunk] = self._server.openai.chat.completions.create(
                model=self.model, messages=messages, stream=True, **self._options
            )
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt is not UTF-8 text. Check the terminal's encoding.") from None
        return stream

    def _pieces(self, stream: Stream[ChatCompletionChunk]) -> Iterator[str]:
        """The answer's text. The route and the reasoning are shown on the way."""
        self._finish: str | None = None
        thinking = False
        for index, chunk in enumerate(stream):
            if index == 0 and chunk.model != self.model:
                note(_route(self.model, chunk.model, stream.response.headers))
            for choice in chunk.choices:
                self._finish = choice.finish_reason or self._finish
                if thought := getattr(choice.delta, "reasoning_content", None):
                    note(thought if thinking else f"[thinking] {thought}", end="")
                    thinking = True
                if thinking and (choice.delta.content or self._finish):
                    note("\n")
                    thinking = False
                yield choice.delta.content or ""


def _route(asked: str, answering: str, headers: Mapping[str, str]) -> str:
    reasons = []
    if label := headers.get("X-Route-Label"):
        reasons.append(f"{unquote(label)}, confidence {headers.get('X-Route-Confidence')}")
    if passed_over := headers.get("X-Route-Fallback"):
        reasons.append(f"in place of {passed_over}")
    return f"[{asked} -> {answering}{': ' if reasons else ''}{'; '.join(reasons)}]"
