"""A client of the backend service that opens a new connection for each call, as LocalAI does."""

from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from app.grpc.backend_pb2 import DESCRIPTOR

METHODS = DESCRIPTOR.services_by_name["Backend"].methods_by_name
HI = [{"role": "user", "content": "Hi"}]
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Client:
    """Each method is an attribute that takes the request's fields. It keeps the last call's metadata."""

    def __init__(self, port, credentials=None, **metadata):
        self.port, self.credentials, self.metadata = port, credentials, metadata

    def using(self, **metadata):
        return Client(self.port, self.credentials, **self.metadata | metadata)

    def channel(self):
        if self.credentials:
            return grpc.secure_channel(f"127.0.0.1:{self.port}", self.credentials, _OPTIONS)
        return grpc.insecure_channel(f"127.0.0.1:{self.port}", _OPTIONS)

    @contextmanager
    def open(self, name, timeout=120, **fields):
        """Start a call, and give its stream or its future. Leaving the block hangs up."""
        method = METHODS[name]
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        metadata = [(key.replace("_", "-"), value) for key, value in self.metadata.items()]
        with self.channel() as channel:
            path, parse = f"/backend.Backend/{name}", GetMessageClass(method.output_type).FromString
            if method.server_streaming:
                call = channel.unary_stream(path, None, parse)(request, timeout, metadata)
            else:
                call = channel.unary_unary(path, None, parse).future(request, timeout, metadata)
            yield call
            call.cancel()

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)

        def call(**fields):
            with self.open(name, **fields) as opened:
                result = list(opened) if METHODS[name].server_streaming else opened.result()
                self.headers = dict(opened.initial_metadata())
                self.trailers = dict(opened.trailing_metadata())
                return result

        return call


@contextmanager
def fails(code, details=""):
    """Expect a status. The dict that it gives is filled with the trailing metadata."""
    with pytest.raises(grpc.RpcError) as caught:
        yield (trailers := {})
    assert caught.value.code().name == code, caught.value.details()
    assert details in caught.value.details()
    trailers.update(caught.value.trailing_metadata() or ())


def tool_calls(replies):
    """Join the pieces of each tool call, as LocalAI does."""
    calls = {}
    for piece in (call for reply in replies for delta in reply.chat_deltas for call in delta.tool_calls):
        call = calls.setdefault(piece.index, {"id": "", "name": "", "arguments": ""})
        for key in call:
            call[key] += getattr(piece, key)
    return list(calls.values())
