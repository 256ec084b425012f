"""`roundhouse eval` against a real server."""

import json

from tests.cli.running import roundhouse


def test_eval_fails_on_an_adapter_that_answers_differently_from_the_baseline(server, tmp_path):
    options = {"model": "a", "temperature": 0, "max_tokens": 4}
    rows = [{"prompt": "word " * 40_000, "expected": "It is too long for the context."}]
    for prompt in ("One", "Two", "Three"):
        reply = server.openai.chat.completions.create(
            messages=[{"role": "user", "content": prompt}], **options
        )
        rows.append({"prompt": prompt, "expected": reply.choices[0].message.content})
    (tmp_path / "rows.json").write_text(json.dumps(rows))

    flags = ["--url", server.url, "--max-tokens", 4, "--fail-on-regression", "--json"]
    result = roundhouse("eval", "rows.json", "a", "b", *flags, cwd=tmp_path, ROUNDHOUSE_API_KEY="secret")

    assert result.returncode == 3, result.stderr
    baseline, candidate = json.loads(result.stdout)["models"]
    assert (baseline["exact_match"], baseline["failed"], baseline["loss_rows"]) == (75, 1, 3)
    assert baseline["loss"] < candidate["loss"]
    assert candidate["fingerprints"] == [server.status("tiny")["adapters"]["b"]]
    assert "Worse than the baseline (3)" in (tmp_path / "eval-report.html").read_text("utf-8")
