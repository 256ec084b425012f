"""Real servers for tests and benchmarks, each with its own port, Ray and folder."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import yaml

from app.cli.environment import private_home
from cluster.local import processes_in_session, signal_all

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDHOUSE = (BIN / "roundhouse", "serve")
RAY_SERVE_RUN = (BIN / "serve", "run", "--address=local")
# A model for tests that send it no request. It loads nothing, so its server starts soonest.
FAR = {"far": {"kind": "remote", "model": "model", "base_url": "http://127.0.0.1:9/v1"}}


def serve_file(models, deployments=(), **args):
    """The content of a config file."""
    application = {"name": "roundhouse", "import_path": "app.main:build", "args": {"models": models, **args}}
    return {"applications": [application | {"deployments": list(deployments)}]}


def shipped(path):
    return yaml.safe_load((ROOT / path).read_text())


def eventually(condition, timeout=60, pause=0.1):
    """Wait for a truthy result and return it. The timeout only ends a test that would hang."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def free_port():
    """A port below the kernel's ephemeral range, which it could hand out before the server has started."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)  # between the ports of Ray's workers and of Serve
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def title(process):
    """The process's command line, or "" if it has ended."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def replicas_among(processes, deployment):
    """Ray puts the deployment's name in the title of a replica's process."""
    return [process for process in processes if f"ServeReplica:roundhouse:{deployment}" in title(process)]


class Server:
    def __init__(self, process, port, folder, api_key):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.folder = folder
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key or "none", max_retries=0)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def status(self, model):
        return self.http.get("/status").json()["models"][model]

    def chat(self, model, question):
        """The streamed text, the model that gave it, and the headers."""
        messages = [{"role": "user", "content": question}]
        stream = self.openai.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=60, stream=True
        )
        chunks = list(stream)
        return "".join(c.choices[0].delta.content for c in chunks), chunks[0].model, stream.response.headers

    def wait_for(self, path, timeout=600):
        """Wait until GET `path` gives 200."""

        def answers():
            assert self.process.poll() is None, self.output
            with suppress(httpx.TransportError):
                return self.http.get(path).status_code == 200

        eventually(answers, timeout, pause=0.5)  # each probe takes CPU from the models that are loading

    def processes(self):
        return processes_in_session(self.process.pid)

    def replicas(self, deployment):
        return replicas_among(self.processes(), deployment)

    def stop(self, signum=signal.SIGTERM):
        self.process.send_signal(signum)
        return self.process.wait(120)


@contextmanager
def start_server(document, command=ROUNDHOUSE, api_key=None, wait_for="/ready", **variables):
    """Serve the config `document` on a free port, from the repository's root."""
    port = free_port()
    # Not pytest's folder: the path of a Unix socket, which Ray keeps here, must be short.
    with tempfile.TemporaryDirectory(prefix="rh", dir="/tmp") as name:
        folder = Path(name)
        config = folder / "config.yaml"
        http_options = {"host": "127.0.0.1"} | document.get("http_options", {}) | {"port": port}
        config.write_text(yaml.safe_dump(document | {"http_options": http_options}, sort_keys=False))
        environment = dict(os.environ)
        if command != ROUNDHOUSE:  # which makes its own
            (folder / "home").mkdir()
            environment |= private_home(folder / "home")
        environment |= {"RAY_TMPDIR": name, "ROUNDHOUSE_DATA": str(folder / "data")}
        environment |= {"ROUNDHOUSE_API_KEY": api_key or ""} | variables
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(
                [*command, config],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        server = Server(process, port, folder, api_key)
        server.grpc_port = document.get("applications", [{}])[0].get("args", {}).get("grpc_port")
        try:
            if wait_for:
                server.wait_for(wait_for)
            yield server
        finally:
            server.http.close()
            server.openai.close()
            with suppress(subprocess.TimeoutExpired):
                server.stop()
            signal_all(server.processes(), signal.SIGKILL)
            process.wait()
