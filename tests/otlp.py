"""An OTLP receiver on loopback, made of the protocol's own message and service definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


class Receiver(otlp_grpc.TraceServiceServicer):
    """`variables` make an exporter send to it, and `exports` is what it has got."""

    def __init__(self):
        self.exports, self.variables = [], {}

    def Export(self, export, _context):
        self.exports.append(export)
        return otlp.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [span for export in self.exports for span in export.resource_spans[0].scope_spans[0].spans]


@contextmanager
def receiving(protocol="http/protobuf"):
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response_only(200)
            self.end_headers()

    if protocol == "grpc":
        otlp_grpc.add_TraceServiceServicer_to_server(receiver, server := grpc.server(ThreadPoolExecutor(1)))
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
    else:
        port = (server := HTTPServer(("127.0.0.1", 0), Handler)).server_port
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    receiver.variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "no_proxy": "127.0.0.1",
    }
    try:
        yield receiver
    finally:
        server.stop(0) if protocol == "grpc" else server.shutdown()
