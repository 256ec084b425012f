"""Asks a server for a model's answer to an example, and for the loss of the expected answer."""

import json
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from app.cli.connection import TIMED_OUT, Connection
from app.cli.evaluation.dataset import ChatExample
from app.cli.evaluation.images import has_images
from app.cli.evaluation.turns import Message, message_text
from app.errors import RemoteError

MAX_RETRY_WAIT_S = 120
_FIRST_RETRY_WAIT_S = 0.5
_RETRIED_STATUSES = (429, 502, 503, 504)
_ROW_STATUSES = (400, 413, 422)  # the request is at fault, so another row may succeed


class Loss(NamedTuple):
    """The negative log likelihood of an expected answer in nats, summed over its tokens."""

    total: float
    num_tokens: int


@dataclass(frozen=True)
class Answer:
    """What one model gave for one example. If the request failed, it has only an error."""

    text: str | None = None
    served_by: str | None = None  # for an alias or a router, the model that it chose
    fingerprint: str | None = None
    finish_reason: str | None = None
    output_tokens: int | None = None
    latency_s: float | None = None
    loss: Loss | None = None
    loss_error: str | None = None
    error: str | None = None
    is_outage: bool = False  # whether either error is the server's fault and not the row's


class _Response(NamedTuple):
    body: Any
    headers: Mapping[str, str]
    latency_s: float  # of the attempt that succeeded


class ModelClient:
    """Runs examples on one model, adapter, alias or router."""

    def __init__(self, server: Connection, name: str, sampling: dict[str, Any], retries: int) -> None:
        self.name = name
        self._server, self._sampling, self._retries = server, sampling, retries
        self._warm_models: set[str | None] = set()
        self._local_options: dict[str, Any] = {}

    def warm_up(self) -> None:
        """Load the model with an untimed request, or raise a RemoteError if it cannot answer a chat."""
        if "data" not in (listing := self._server.request("GET", "/v1/models")):
            raise RemoteError(f"{self._server.url} answers, but lists no models. Check --url.")
        kinds = {card["id"]: card.get("kind") for card in listing["data"]}
        # A salt keeps this model from reusing the prefix cache of another name or an earlier run.
        # A fine-tune may answer with a special token of its own, which must then be in the text.
        # Other providers reject these parameters, so they are left out if a remote model might get them.
        if not self._may_reach_remote_model(kinds):
            self._local_options = {"cache_salt": uuid.uuid4().hex, "skip_special_tokens": False}
        greeting = ChatExample(0, [{"role": "user", "content": "Hello"}], None)
        if error := self._generate(greeting, self._sampling | {"max_tokens": 16}).error:
            raise RemoteError(f"'{self.name}' cannot be evaluated: {error}")

    def evaluate(self, example: ChatExample) -> Answer:
        """Return the model's answer and the loss of the expected one. A failure is returned, not raised."""
        answer = self._generate(example, self._sampling)
        if answer.error or example.expected is None:
            return answer
        if not answer.fingerprint:
            return replace(answer, loss_error="A remote model cannot score a given answer.")
        try:
            return self._with_loss(answer, example, [*example.messages, example.expected])
        except RemoteError as error:
            return replace(answer, loss_error=error.message, is_outage=_is_retried(error))

    def _may_reach_remote_model(self, kinds: dict[str, str | None]) -> bool:
        if kinds.get(self.name) not in ("alias", "router"):
            return kinds.get(self.name) == "remote"
        # A key that is limited to some models is not shown the others.
        return "remote" in kinds.values() or self._server.status().get("allowed_models") is not None

    def _generate(self, example: ChatExample, sampling: dict[str, Any]) -> Answer:
        body = {"model": self.name, "messages": example.messages} | example.prompt_fields
        try:
            reply = self._post("/v1/chat/completions", body | sampling | self._local_options)
        except RemoteError as error:
            return Answer(error=error.message, is_outage=error.status not in _ROW_STATUSES)
        choice, served_by = reply.body["choices"][0], reply.body["model"]
        is_warm = served_by in self._warm_models  # a first answer may have waited for a load
        self._warm_models.add(served_by)
        return Answer(
            text=message_text(choice["message"]),
            served_by=served_by,
            fingerprint=reply.headers.get("X-Model-Fingerprint"),
            finish_reason=choice["finish_reason"],
            output_tokens=(reply.body.get("usage") or {}).get("completion_tokens"),
            latency_s=reply.latency_s if is_warm else None,
        )

    def _with_loss(self, answer: Answer, example: ChatExample, whole_chat: list[Message]) -> Answer:
        """Score the tokens that the expected message adds to the prompt, on the weights that answered."""
        model, pin = {"model": answer.served_by}, {"X-Model-Fingerprint": str(answer.fingerprint)}
        chat: dict[str, Any] = model | example.prompt_fields
        prompt = self._post("/tokenize", chat | {"messages": example.messages}, pin).body["tokens"]
        chat |= {"messages": whole_chat, "add_generation_prompt": False}
        whole = self._post("/tokenize", chat, pin).body["tokens"]
        if has_images(whole_chat):  # token ids do not say which image they stand for
            scores = self._score_chat(chat, whole, pin)
        else:
            scoring = model | {"prompt": whole, "echo": True, "logprobs": 0, "max_tokens": 0}
            scores = self._post("/v1/completions", scoring, pin).body["choices"][0]["logprobs"]

        # The prompt's last token may merge with the answer's first, so the two need not agree to the end.
        start = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))))
        # A template may put a newline after the end-of-turn token, which a model never generates.
        end = len(whole) - len(list(takewhile(str.isspace, reversed(scores["tokens"]))))
        if not (logprobs := scores["token_logprobs"][max(start, 1) : end]):
            return replace(answer, loss_error="The chat template leaves out the expected answer.")
        return replace(answer, loss=Loss(-sum(logprobs), len(logprobs)))

    def _score_chat(self, chat: dict[str, Any], tokens: list[int], pin: dict[str, str]) -> dict[str, Any]:
        """Return the logprobs of a chat's tokens, in the form of a text completion's."""
        reply = self._post("/v1/chat/completions", chat | {"prompt_logprobs": 0, "max_tokens": 1}, pin)
        pairs = zip(reply.body["prompt_logprobs"], tokens, strict=True)
        entries: list[dict[str, Any]] = [entry[str(token)] if entry else {} for entry, token in pairs]
        return {
            "tokens": [entry.get("decoded_token", "") for entry in entries],
            "token_logprobs": [entry.get("logprob") for entry in entries],
        }

    def _post(self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None) -> _Response:
        return post_with_retries(self._server, self._retries, path, body, headers)


def post_with_retries(
    server: Connection, retries: int, path: str, body: dict[str, Any], headers: dict[str, str] | None
) -> _Response:
    """Send a request, and retry it if the server is busy or down. Latency leaves out the waits."""
    body = {key: value for key, value in body.items() if value is not None}
    attempt = 0
    while True:
        start = time.perf_counter()
        try:
            with server.stream("POST", path, json=body, headers=headers) as response:
                content = response.read()
            return _Response(json.loads(content), response.headers, time.perf_counter() - start)
        except RemoteError as error:
            if attempt == retries or not _is_retried(error):
                raise
            time.sleep(_retry_wait(error, attempt))
            attempt += 1


def _is_retried(error: RemoteError) -> bool:
    return error.status in _RETRIED_STATUSES and error.code != TIMED_OUT  # a timeout took minutes already


def _retry_wait(error: RemoteError, attempt: int) -> float:
    """Return an exponential backoff in seconds, or the server's `Retry-After` if that is longer."""
    asked = error.retry_after or ""
    seconds = float(asked) if asked.replace(".", "", 1).isdecimal() else 0
    return min(max(seconds, _FIRST_RETRY_WAIT_S * 2.0**attempt), MAX_RETRY_WAIT_S)
