"""`roundhouse eval` against a stand-in, for answers and failures that a real server will not give."""

import json
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from app.cli.connection import Connection
from app.cli.entrypoint import main
from app.cli.evaluation import client, runner
from app.cli.evaluation.client import Answer
from app.cli.evaluation.dataset import ChatExample
from app.cli.evaluation.metrics import is_exact_match, is_valid_json
from app.errors import RemoteError
from tests.cli.running import stand_in

ROWS = {"one": "1", "two": "2", "list": "[1, 2]", "map": '{"a": 1, "b": 2}'}
WRONG = {"two": "3", "map": '{"a": 1,'}
JSON = {"Content-Type": "application/json"}


class FakeServer:
    """`good` and `far` give the expected answers, and `bad` gets two wrong. Its clock is simulated."""

    def __init__(self):
        self.chats, self.waits, self.now = [], [], 0
        self.kinds = {"good": "generator", "bad": "generator", "far": "remote"}
        self.answers = {"good": ROWS, "far": ROWS, "bad": ROWS | WRONG}
        self.allowed_models = None
        self.failures = {}  # by model and prompt: the status and headers of each attempt in turn

    def sleep(self, seconds):
        self.waits.append(seconds)
        self.now += seconds

    def answer(self, path, content):
        body = json.loads(content or "{}")
        if path == "/v1/models":
            reply = {"data": [{"id": name, "kind": kind} for name, kind in self.kinds.items()]}
        elif path == "/status":
            reply = {"models": {}, "allowed_models": self.allowed_models}
        elif path == "/tokenize":
            reply = {"tokens": [1, 2, 3, 4, 5] if "add_generation_prompt" in body else [1, 2]}
        elif path == "/v1/completions":
            logprobs = [None, -9, -1, -1 if body["model"] == "good" else -2, -9]
            reply = {"choices": [{"logprobs": {"tokens": list("abcd\n"), "token_logprobs": logprobs}}]}
        else:
            return self.chat(body)
        return 200, JSON, json.dumps(reply).encode()

    def chat(self, body):
        self.chats.append(body)
        model, prompt = body["model"], body["messages"][-1]["content"]
        if failures := [(404, {})] if model not in self.kinds else self.failures.get((model, prompt)):
            status, headers = failures.pop(0)
            return status, JSON | headers, json.dumps({"error": {"message": f"Cause {status}."}}).encode()
        self.now += 100 if prompt == "Hello" else 3 if model == "bad" else 2
        choice = {"message": {"content": self.answers[model].get(prompt, "")}, "finish_reason": "stop"}
        reply = {"model": model, "choices": [choice], "usage": {"completion_tokens": 4}}
        return (
            200,
            JSON | ({} if model == "far" else {"X-Model-Fingerprint": model}),
            json.dumps(reply).encode(),
        )


@pytest.fixture
def fake(monkeypatch):
    fake = FakeServer()
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=fake.sleep, perf_counter=lambda: fake.now))
    return fake


@pytest.fixture
def evaluate(fake, tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Its `code` is a message if it exits with one."""

    def evaluate(arguments, rows=ROWS):
        lines = [json.dumps({"prompt": prompt, "expected": expected}) for prompt, expected in rows.items()]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        monkeypatch.setattr(
            "sys.argv", ["roundhouse", "eval", "rows.jsonl", *arguments.split(), "--url", url]
        )
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=json.loads(out) if out[:1] == "{" else None)

    monkeypatch.chdir(tmp_path)
    with stand_in(fake.answer) as url:
        yield evaluate


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.text += data


def test_the_table_has_each_models_metrics_and_no_loss_for_a_remote_one(evaluate):
    result = evaluate("good bad far")
    assert result.code == 0
    assert [" ".join(line.split()) for line in result.out.splitlines()] == [
        "MODEL EXACT MATCH VALID JSON LOSS LATENCY P50 LATENCY P95 TOKENS FAILED",
        "good 100.0% 100.0% 1.0000 2.000 s 2.000 s 4.0 0",
        "bad 50.0% 50.0% 1.5000 3.000 s 3.000 s 4.0 0",
        "far 100.0% 100.0% - 2.000 s 2.000 s 4.0 0",
        "",
        "far: 4 of 4 rows had no loss. Line 1: A remote model cannot score a given answer.",
    ]


def test_models_are_warmed_up_take_turns_and_share_no_prefix_cache(evaluate, fake):
    evaluate("good bad far --limit 3")
    assert [chat["messages"][0]["content"] for chat in fake.chats[:4]] == ["Hello"] * 3 + ["one"]
    assert "".join(chat["model"][0] for chat in fake.chats) == "gbf" + "gbf" + "bfg" + "fgb"
    salts = {chat["model"]: chat.get("cache_salt") for chat in fake.chats}
    assert len(set(salts.values())) == 3
    assert salts["far"] is None


@pytest.mark.parametrize("kind", ["alias", "router"])
@pytest.mark.parametrize(
    ("others", "allowed_models", "is_salted"),
    [({}, None, True), ({"far": "remote"}, None, False), ({}, ["good"], False)],
)
def test_no_salt_is_sent_where_a_remote_model_might_get_it(
    evaluate, fake, kind, others, allowed_models, is_salted
):
    fake.kinds, fake.allowed_models = {"good": kind} | others, allowed_models
    evaluate("good --limit 1")
    assert ["cache_salt" in chat for chat in fake.chats] == [is_salted] * 2


def test_a_busy_server_is_retried_and_the_waits_are_not_latency(evaluate, fake):
    fake.failures["good", "two"] = [(429, {"Retry-After": "7"}), (503, {}), (429, {"Retry-After": "9999"})]
    [summary] = evaluate("good --json").json["models"]
    assert fake.waits == [7, 1, client.MAX_RETRY_WAIT_S]
    assert (summary["exact_match"], summary["latency_p95_s"]) == (100, 2)


def test_a_refused_row_counts_as_wrong_and_the_others_still_run(evaluate, fake):
    fake.failures["good", "two"] = [(400, {})]
    result = evaluate("good --json --concurrency 3")
    assert (result.code, fake.waits, result.json["models"][0]["exact_match"]) == (0, [], 75)
    assert [row["answers"][0]["error"] for row in result.json["rows"]] == [None, "Cause 400.", None, None]


def test_a_row_that_the_baseline_lost_to_an_outage_cannot_pass_a_check(evaluate, fake):
    fake.failures["good", "two"] = [(503, {})] * 3
    assert "prove nothing" in evaluate("good far --fail-on-regression --retries 2").code
    assert fake.waits == [0.5, 1]


def test_a_lasting_outage_ends_the_run_and_keeps_its_rows(evaluate, fake, tmp_path):
    rows = ROWS | {f"more {number}": "x" for number in range(20)}
    fake.failures = {("good", prompt): [(503, {})] for prompt in rows if prompt not in ROWS}
    result = evaluate("good --json --retries 0", rows)
    assert result.code == "The server failed on 5 consecutive rows: Cause 503."
    assert len(result.json["rows"]) == 9
    assert "Only 9 of 24 rows ran." in Page(tmp_path / "eval-report.html").text


def test_ctrl_c_keeps_the_finished_rows(evaluate, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.tqdm, "update", interrupt)
    result = evaluate("good --json")
    assert (result.code, len(result.json["rows"])) == (130, 1)


@pytest.mark.parametrize(
    ("arguments", "failed"),
    [
        ("good bad --fail-on-regression", ["exact_match", "valid_json", "loss"]),
        ("bad good far --fail-on-regression", []),
        (
            "good bad --tolerance exact_match=50 --tolerance valid-json=49% --tolerance loss=inf",
            ["valid_json"],
        ),
        ("far bad --tolerance exact_match=50 --tolerance valid_json=50 --tolerance latency=49", ["latency"]),
        ("good far --tolerance loss=1", ["loss"]),
        ("bad --min-exact-match 51", ["exact_match"]),
        ("bad good --min-exact-match 100", []),
    ],
)
def test_a_failed_check_exits_with_3(evaluate, arguments, failed):
    result = evaluate(f"{arguments} --json")
    assert [line.split()[1] for line in result.json["regressions"]] == failed
    assert result.code == (3 if failed else 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("good missing", "'missing' cannot be evaluated: Cause 404."),
        ("good --fail-on-regression", "needs two models"),
        ("good --report rows.jsonl", "would overwrite"),
        ("good --report .", "cannot be written"),
        ("good --report rows.jsonl/a.html", "cannot be written"),
        ("good --min-exact-match 1", "need expected answers"),
    ],
)
def test_a_mistake_is_refused_before_any_row_runs(evaluate, fake, arguments, cause):
    assert cause in evaluate(arguments, {"one": None}).code
    assert all(chat["messages"][0]["content"] == "Hello" for chat in fake.chats)


def test_a_url_of_some_other_server_is_refused():
    with stand_in(lambda *_: (200, {}, b"<html>")) as url, pytest.raises(RemoteError, match="Check --url"):
        client.ModelClient(Connection(url), "good", {}, retries=0).warm_up()


def test_the_report_has_the_rows_that_differ_with_regressions_first_and_text_as_text(
    evaluate, fake, tmp_path
):
    markup = '</div><script>alert("é")</script><img src=x> {{ 6 * 7 }} &amp;'
    fake.answers["bad"] |= {markup: f"{markup}\x1b<iframe>"}
    evaluate("good bad --report new/report.html", {markup: f"<a href=x>{markup}"} | ROWS)
    page = Page(tmp_path / "new/report.html")
    assert page.ids == ["line-3", "line-5", "line-1"]
    assert page.text.count(markup) == 3
    assert "\\x1b<iframe>" in page.text
    assert "mark" in page.tags
    assert page.tags.isdisjoint({"script", "img", "a", "iframe", "link"})


@pytest.mark.parametrize(
    ("expected", "text", "matches", "is_json"),
    [
        ("caf\u00e9\r\nb", " cafe\u0301\nb\n", True, None),
        ("Yes", "yes", False, None),
        ('{"a": 1, "b": "é"}', '{"b":"\\u00e9","a":1}', True, True),
        ("[1.0, 0.5]", "[1, 0.50]", True, True),
        ("[1]", "[true]", False, True),
        ("[1]", "[NaN]", False, False),
        ("[1]", "```json\n[1]\n```", False, False),
        ("[1]", None, False, False),
        (None, "{}", None, True),
    ],
)
def test_exact_match_and_valid_json(expected, text, matches, is_json):
    pair = ChatExample(1, [], expected and {"content": expected}), Answer(text)
    assert (is_exact_match(*pair), is_valid_json(*pair)) == (matches, is_json)
