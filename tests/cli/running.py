"""The `roundhouse` command as a user runs it, and stand-ins on loopback for what it talks to."""

import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers import BIN, ROOT


def roundhouse(*arguments, cwd=ROOT, stdin="", **variables):
    return subprocess.run(
        [BIN / "roundhouse", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"ROUNDHOUSE_API_KEY": ""} | variables,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )


def refusal(result):
    """The one line that a failed command must end with."""
    assert result.returncode == 1, result.stderr
    assert "Ray has started" not in result.stdout
    [line] = result.stderr.splitlines()
    return line


@contextmanager
def stand_in(answer):
    """Gives the URL of a server. `answer(path, body)` returns its status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.path, asked)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
