"""How long the default config takes to be ready, and the memory of all its processes."""

import os
import tempfile
from pathlib import Path

import openai
import yaml

from benchmarks.servers import roundhouse


def main() -> None:
    config = yaml.safe_load(Path("serve_config.yaml").read_bytes())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROUNDHOUSE_CACHE"] = cache
        for start in ("First start, compiling", "Second start"):
            with roundhouse(config) as server:
                client = openai.OpenAI(base_url=server.url, api_key="unused")
                client.embeddings.create(model="embed", input="Hello")
                for model in ("chat", "sql", "json", "auto"):
                    client.chat.completions.create(
                        model=model, messages=[{"role": "user", "content": "Hello"}], max_tokens=16
                    )
                print(f"{start}: ready in {server.start_seconds:.0f} s, {server.memory_gb():.2f} GB")


if __name__ == "__main__":
    main()
