"""The same questions through each way in, from 16 clients at once."""

import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.inputs import SMALL, Words
from benchmarks.servers import Server, application, generator, roundhouse
from benchmarks.teams import Batches
from benchmarks.workloads import TOKENS_OUT, Figures
from roundhouse import LocalClient
from tests.grpc.client import Client as GrpcClient
from tests.load import Body, call
from tests.servers import free_port

CLIENTS, REQUESTS = 16, 32
Chat = list[Body]


def _chat_body(chat: Chat) -> Body:
    return {"model": "base", "messages": chat, "max_tokens": TOKENS_OUT, "temperature": 0}


def _responses_body(chat: Chat) -> Body:
    return {"model": "base", "input": chat, "max_output_tokens": TOKENS_OUT, "temperature": 0}


def _seconds(ask: Callable[[Chat], object], chats: list[Chat]) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(ask, chats))
    return time.perf_counter() - began


def _through_server(server: Server, grpc_port: int, chats: list[Chat]) -> Figures:
    def over_http(route: str, body: Callable[[Chat], Body], chat: Chat) -> None:
        call("POST", f"{server.url}/{route}", json=body(chat) | {"stream": True})

    def over_grpc(chat: Chat) -> None:
        GrpcClient(grpc_port, model="base").PredictStream(Messages=chat, Tokens=TOKENS_OUT, Temperature=0)

    ways: dict[str, Callable[[Chat], None]] = {
        "chat": partial(over_http, "chat/completions", _chat_body),
        "Responses": partial(over_http, "responses", _responses_body),
        "Messages": partial(over_http, "messages", _chat_body),
        "gRPC": over_grpc,
    }
    _seconds(ways["chat"], chats)  # so that all find the prompts in the prefix cache
    seconds, batches = {name: _seconds(ask, chats) for name, ask in ways.items()}, Batches(server, "")
    time.sleep(3)  # until the server counts as idle
    return seconds | {"batch": batches.wait(batches.start("/v1/chat/completions", map(_chat_body, chats)))}


async def each_way_in(repeats: int) -> AsyncIterator[Figures]:
    """The rate of each way in, as a share of that of streamed chat completions"""
    words, config = Words(SMALL, 0), application({"base": generator(SMALL)})
    config["applications"][0]["args"]["grpc_port"] = port = free_port()
    with roundhouse(config) as server, LocalClient(SMALL) as local:

        def in_process(chat: Chat) -> None:
            list(local.chat.completions.create(**_chat_body(chat), stream=True))

        for _ in range(repeats):
            questions = (f"Write a long story with these words: {words.text(8, 8)}" for _ in range(REQUESTS))
            chats: list[Chat] = [[{"role": "user", "content": question}] for question in questions]
            seconds = _through_server(server, port, chats)
            with server.suspended():
                _seconds(in_process, chats)
                seconds["LocalClient"] = _seconds(in_process, chats)
            chat_seconds = seconds.pop("chat")
            yield {"chat, s": chat_seconds} | {name: chat_seconds / each for name, each in seconds.items()}
