"""Stored completions and sampled capture, through OpenAI's SDK and our routes."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from app.cli.evaluation.dataset import read_dataset
from app.cli.training_rows import read_rows
from app.config import CaptureLimits
from app.errors import NotFound
from app.messages import Delta, Started, ToolCallDelta
from app.registry.captures import Capture, CaptureQuery, CaptureStore
from app.registry.database import FORMAT, Database
from tests.registry.in_process import MODELS, adapter_files, json_lines, serving, zipped
from tests.registry.test_batches import sdk
from tests.registry.test_full_disk import Disk
from tests.registry.test_teams import chat, new_key

ROUTE = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def capturing(tmp_path, capture, **keys):
    return serving(tmp_path, models=MODELS | {"chat": MODELS["chat"] | {"capture": capture} | keys})


def say(admin, text, key=None, **body):
    return chat(admin, key, messages=[{"role": "user", "content": text}], **body).json()["id"]


def previews(admin, key=None, **query):
    return [each["preview"] for each in admin.get(ROUTE, params=query, headers=key).json()["data"]]


def exported(admin, model="chat", key=None, **query):
    return json_lines(admin.get(f"{ROUTE}/export", params={"model": model} | query, headers=key).content)


def test_nothing_is_kept_unless_it_is_asked_for(admin, tmp_path):
    assert "X-Capture-Id" not in chat(admin, None).headers
    admin.post("/v1/responses", json={"model": "chat", "input": "Hi", "store": True}).raise_for_status()
    assert previews(admin) == []
    with serving(tmp_path / "off", store_completions=False) as off:
        assert chat(off, None, store=True).headers["X-Ignored"] == "store"
        assert previews(off) == []


def test_openais_sdk_stores_lists_updates_and_deletes(admin, tmp_path):
    completions = sdk(admin).chat.completions
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "xyzzy"}]
    reply = completions.create(model="chat", messages=messages, store=True, metadata={"a": "1", "b": "2"})
    *_, last = completions.create(model="auto", messages=messages, store=True, stream=True)

    stored = completions.retrieve(reply.id)
    assert (stored.choices, stored.created, stored.system_fingerprint) == (
        reply.choices,
        reply.created,
        "abc",
    )
    assert stored.usage.total_tokens == reply.usage.total_tokens
    assert [each.id for each in completions.list(limit=1)] == [reply.id, last.id]
    assert [each.id for each in completions.list(order="desc", limit=1)] == [last.id, reply.id]
    assert [each.id for each in completions.list(model="auto")] == [last.id]
    assert [each.id for each in completions.list(metadata={"a": "1"})] == [reply.id]
    assert list(completions.list(metadata={"a": "1", "b": "3"})) == []
    completions.update(last.id, metadata={"b": "3"})
    assert [each.id for each in completions.list(metadata={"b": "3"})] == [last.id]
    listed = admin.get(f"{ROUTE}/{reply.id}/messages", params={"after": f"{reply.id}-0"}).json()["data"]
    assert [(each["role"], each["content"]) for each in listed] == [("user", "xyzzy")]

    assert completions.delete(reply.id).deleted and completions.delete(last.id).deleted
    with pytest.raises(openai.NotFoundError):
        completions.retrieve(reply.id)
    admin.delete("/v1/decisions").raise_for_status()
    assert b"xyzzy" not in (tmp_path / "state/state.db").read_bytes()


@pytest.mark.parametrize("metadata", [[], "text", {"long": "x" * 70_000}])
def test_no_chat_is_refused_for_its_metadata(admin, metadata):
    plain, stored = (chat(admin, None, metadata=metadata, store=store) for store in (False, True))
    assert (plain.status_code, plain.headers.get("X-Ignored")) == (200, None)
    assert (stored.status_code, stored.headers["X-Ignored"]) == (200, "metadata")
    assert [each.metadata for each in sdk(admin).chat.completions.list()] == [{}]


def test_metadata_that_is_no_text_is_found_by_its_json(admin):
    say(admin, "Hi", store=True, metadata={"user": 7, "is_test": True})
    [found] = sdk(admin).chat.completions.list(metadata={"user": "7"})
    assert found.metadata == {"user": "7", "is_test": "true"}


def test_a_listing_goes_on_after_a_chat_that_was_deleted(admin):
    ids, completions = [say(admin, str(n), store=True) for n in range(5)], sdk(admin).chat.completions
    assert [completions.delete(each.id).id for each in completions.list(limit=2)] == ids


def test_a_key_reaches_only_its_own_and_the_admin_all(admin):
    one, two = new_key(admin, "one"), new_key(admin, "two")
    path = f"{ROUTE}/{say(admin, 'Mine', one, store=True)}"
    calls = [("GET", ""), ("GET", "/messages"), ("POST", ""), ("POST", "/feedback"), ("DELETE", "")]
    for method, rest in calls:
        body = {} if method == "POST" else None
        assert admin.request(method, path + rest, json=body, headers=two).status_code == 404
    assert admin.delete(ROUTE, params={"model": "chat"}, headers=two).json()["deleted"] == 0
    assert [previews(admin, key) for key in (one, two, None)] == [["Mine"], [], ["Mine"]]
    assert [len(exported(admin, key=key)) for key in (one, two, None)] == [1, 0, 1]


def test_the_config_captures_every_protocol_and_pushed_adapters_by_version(tmp_path):
    with capturing(tmp_path, True) as admin:
        admin.put("/v1/adapters/sql", params={"system_prompt": "SQL only."}, content=zipped(adapter_files(1)))
        message = {"model": "sql", "max_tokens": 9, "messages": [{"role": "user", "content": "One"}]}
        replies = [
            admin.post("/v1/messages", json=message),
            admin.post("/v1/responses", json={"model": "sql", "input": "Two"}),
        ]
        for reply in replies:
            assert admin.get(f"{ROUTE}/{reply.json()['id']}").json()["id"] == reply.headers["X-Capture-Id"]
        admin.put("/v1/adapters/sql", content=zipped(adapter_files(2)))
        say(admin, "Three", model="sql")
        admin.post("/v1/completions", json={"model": "sql", "prompt": "No chat"}).raise_for_status()
        found = [previews(admin, model=name) for name in ("sql", "sql@1", "sql@2", "chat")]
        assert found == [["One", "Two", "Three"], ["One", "Two"], ["Three"], []]
        assert [each["content"] for each in exported(admin, "sql")[0]["messages"]] == [
            "SQL only.",
            "One",
            "Hello",
        ]


def test_the_rate_samples_and_an_adapter_can_opt_out(tmp_path, monkeypatch):
    (folder := tmp_path / "adapter").mkdir()
    for name, content in adapter_files(1).items():
        (folder / name).write_bytes(content)
    adapters = {"private": {"source": str(folder), "capture": False}}
    with capturing(tmp_path / "state", {"rate": 0.25}, adapters=adapters) as admin:
        for draw, model in ((0.2, "chat"), (0.3, "chat"), (0.0, "private")):
            monkeypatch.setattr("app.gateway.capture.random.random", lambda draw=draw: draw)
            say(admin, str(draw), model=model)
        assert previews(admin) == ["0.2"]


@pytest.mark.parametrize("limit", [{"max_rows": 3}, {"max_mib": 3.5 * 10_500 / 2**20}])
def test_a_flood_drops_its_own_oldest_and_never_what_has_feedback(tmp_path, limit):
    with capturing(tmp_path, limit) as admin:
        quiet, loud = new_key(admin, "quiet"), new_key(admin, "loud")
        rated = say(admin, "r" * 10_000, loud)
        admin.post(f"{ROUTE}/{rated}/feedback", json={"rating": "good"}).raise_for_status()
        ids = [say(admin, text * 10_000, quiet if text == "q" else loud) for text in "q12345"]
        assert [text[0] for text in previews(admin)] == list("rq45")
        rate = lambda each, key: admin.post(f"{ROUTE}/{each}/feedback", json={"rating": "bad"}, headers=key)  # noqa: E731
        tries = (ids[0], quiet), (ids[-2], loud), (ids[-1], loud), (ids[-1], None)
        assert [rate(*each).status_code for each in tries] == [200, 200, 400, 200]


def test_a_key_can_change_its_feedback_at_the_limit(tmp_path):
    with capturing(tmp_path, {"max_rows": 1}) as admin:
        key = new_key(admin)
        for text in "ab":
            path = f"{ROUTE}/{say(admin, text, key)}/feedback"
            admin.post(path, json={"rating": "good"}).raise_for_status()
        assert admin.post(path, json={"rating": "bad", "correction": "Hi"}, headers=key).status_code == 200
        with pytest.raises(NotFound):
            admin.registry.stores.captures.set_feedback("dropped", {"rating": "good"}, None)


def test_metadata_that_is_set_later_counts_towards_max_mib(tmp_path):
    with capturing(tmp_path, {"max_mib": 0.01}) as admin:
        admin.post(f"{ROUTE}/{say(admin, 'a')}", json={"metadata": {"k": "x" * 20_000}}).raise_for_status()
        say(admin, "b")
        assert previews(admin) == ["b"]


def test_an_odd_answer_harms_no_other_capture(tmp_path):
    with capturing(tmp_path, {"max_mib": 0.01}) as admin:
        say(admin, "first")
        for text in ("x" * 20_000, "half of \ud83d"):  # the second can come from a remote model
            admin.backend.events = [Started("abc", 5, 2), Delta("", [1], "stop", reasoning=text)]
            say(admin, text[:4], include_reasoning=False)
        assert previews(admin) == ["first", "half"]


def test_chats_that_waited_for_a_full_disk_are_cleared_too(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch)
    with capturing(tmp_path, True) as admin:
        for letter in "abcdef":
            say(admin, letter * 500_000)
        assert len(previews(admin)) == 6
        admin.registry.scan()  # which sets the reserve aside
        disk.fill()
        say(admin, "unsaved")
        assert admin.delete(ROUTE, params={"model": "chat"}).json()["deleted"] == 7
        assert previews(admin) == []


def test_clearing_needs_no_larger_journal_than_a_full_disks_reserve(tmp_path, monkeypatch):
    store = CaptureStore(database := Database(tmp_path))
    blank = Capture("", "completion", "", "api", 7, f'"{"x" * 20_000}"', "{}", CaptureLimits())
    store.save([replace(blank, id=str(index), name="ab"[index % 2]) for index in range(1600)])

    def connect(path, connect=Database._connect):
        (opened := connect(path)).thing.execute("PRAGMA journal_mode = PERSIST")
        return opened

    monkeypatch.setattr(database, "_connect", connect)
    assert store.delete(CaptureQuery("completion", name="a")) == 800
    assert (tmp_path / "state.db-journal").stat().st_size < 16 * 2**20
    assert {each.name for each in store.page(CaptureQuery("completion"), 100)[0]} == {"b"}


def test_an_export_has_the_fetched_image_and_the_reasoning_effort(admin, monkeypatch, tmp_path):
    async def fetch(chat, *_):
        return replace(chat, images={key: replace(each, fetched=b"PNG") for key, each in chat.images.items()})

    monkeypatch.setattr("app.gateway.gateway.fetch_images", fetch)
    image = {"type": "image_url", "image_url": {"url": "https://images.example/cat.png?expires=1"}}
    say(admin, [image], store=True, reasoning_effort="low")
    [row] = exported(admin)
    assert row["messages"][0]["content"] == [image | {"image_url": {"url": "data:image/png;base64,UE5H"}}]
    (file := tmp_path / "traffic.jsonl").write_bytes(admin.get(f"{ROUTE}/export?model=chat").content)
    [trained], _ = read_rows([file], None, 0, read_dataset)
    assert trained.chat.reasoning_effort == "low"


def test_an_export_has_corrections_and_no_bad_or_cut_off_answer(admin, tmp_path):
    def review(completion, **feedback):
        return admin.post(f"{ROUTE}/{completion}/feedback", json=feedback)

    plain, good, bad, wrong = (say(admin, text, store=True) for text in ("plain", "good", "bad", "wrong"))
    admin.backend.events = [Started("abc", 5, 2), Delta("Hel", [1], "length")]
    say(admin, "cut off", store=True)
    review(good, rating="good"), review(bad, rating="bad"), review(wrong, rating="bad", correction='"Ça"\n')
    review(plain, rating="bad"), review(plain)
    for refused in ({"correction": " "}, {"rating": "fine"}, {"corection": "x"}):
        assert review(plain, **refused).status_code == 400

    (file := tmp_path / "traffic.jsonl").write_bytes(admin.get(f"{ROUTE}/export?model=chat").content)
    rows = [(each.messages[0]["content"], each.expected_text) for each in read_dataset(file)]
    assert rows == [("plain", "Hello"), ("good", "Hello"), ("wrong", '"Ça"\n')]
    assert len(exported(admin, reviewed=True)) == 2
    assert admin.get(f"{ROUTE}/export?model=chatt").status_code == 404
    assert admin.delete(ROUTE, params={"model": "chat", "reviewed": False}).json()["deleted"] == 2


def test_an_export_teaches_no_earlier_answer_of_a_chat(admin, tmp_path):
    turns = [("user", "Hi"), ("assistant", "Wrong"), ("user", "Try again")]
    chat(admin, None, store=True, messages=[{"role": role, "content": text} for role, text in turns])
    (file := tmp_path / "traffic.jsonl").write_bytes(admin.get(f"{ROUTE}/export?model=chat").content)
    assert [each.unlearned for each in read_dataset(file)] == [{1}]


def test_tool_calls_keep_their_ids_and_can_be_corrected(admin):
    pieces = ToolCallDelta(0, '{"city": ', "weather"), ToolCallDelta(0, '"Rome"}')
    admin.backend.events = [Started("abc", 5, 2), Delta("", [1], calls=pieces[:1])]
    admin.backend.events.append(Delta("", [2], "tool_calls", calls=pieces[1:]))
    reply = chat(admin, None, store=True, tools=TOOLS).json()
    [row] = exported(admin)
    assert (row["messages"][-1], row["tools"]) == (reply["choices"][0]["message"], TOOLS)

    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    correction = {"role": "assistant", "tool_calls": [{"function": function}]}
    admin.post(f"{ROUTE}/{reply['id']}/feedback", json={"correction": correction}).raise_for_status()
    assert exported(admin)[0]["messages"][-1]["tool_calls"][0]["function"] == function


def test_a_continued_answer_exports_as_one_message(admin):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    chat(admin, None, messages=messages, continue_final_message=True, store=True).raise_for_status()
    assert [each["content"] for each in exported(admin)[0]["messages"]] == ["Hi", "Well, Hello"]


def test_format_1s_decisions_read_the_same_before_and_after_their_migration(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "compat/610e037/state/state.db", tmp_path)
    with closing(sqlite3.connect(tmp_path / "state.db")) as old, old:
        row = 'A "b"\n数据', "Before", "[0.1, 2.0]", "", 0.1 + 0.2, None, 1, "new"
        old.execute(
            "INSERT INTO decisions VALUES (NULL, 'dec_1', 'api', 'auto', 7, ?, ?, ?, ?, ?, ?, ?, ?)", row
        )
        old.execute(  # SQLite saves a NaN as NULL
            "INSERT INTO decisions VALUES (0, '0', 'api', 'auto', 7, 'a', '', '[]', '', NULL, '', 1, NULL)"
        )
        [count] = old.execute("SELECT count(*) FROM decisions").fetchone()
    store = CaptureStore(database := Database(tmp_path))
    before, _ = store.page(CaptureQuery("decision"), 1000)
    with database.write() as connection:
        assert connection.execute("PRAGMA user_version").fetchone()[0] == FORMAT
    assert store.page(CaptureQuery("decision"), 1000)[0] == before and len(before) == count
    assert before[0][-3:] == (
        {"text": 'A "b"\n数据', "history": "Before", "features": [0.1, 2.0]},
        {"label": "", "confidence": 0.1 + 0.2, "model": None, "fell_back": True},
        {"label": "new"},
    )
