"""Serves a GGUF file with OpenVINO GenAI's continuous batching: `python openvino_server.py FILE PORT`.

It runs in OpenVINO's own environment, and does only what the benchmark asks for: greedy, streamed completions
of token ids. It sends no text, so it does less for a token than a real server would.
"""

import itertools
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openvino
import openvino_genai as genai

_arrivals: queue.Queue[tuple[list[int], int, queue.Queue[int]]] = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        body, counts = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), queue.Queue[int]()
        _arrivals.put((body["prompt"], body["max_tokens"], counts))
        self.do_GET()
        total = 0
        while total < body["max_tokens"]:
            total += counts.get()
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": total}
            chunk = {"choices": [{"text": ""}], "usage": usage}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def main(file: str, port: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    pipeline, running, ids = genai.ContinuousBatchingPipeline(file, scheduler, "CPU"), [], itertools.count()
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        while not pipeline.has_non_finished_requests() or not _arrivals.empty():
            prompt, max_tokens, counts = _arrivals.get()
            config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
            handle = pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt], np.int64)), config)
            running.append((handle, counts))
        pipeline.step()
        for handle, counts in running:
            while handle.can_read():
                if count := sum(len(output.generated_ids) for output in handle.read().values()):
                    counts.put(count)
        running = [each for each in running if each[0].get_status() == genai.GenerationStatus.RUNNING]


if __name__ == "__main__":
    main(*sys.argv[1:])
