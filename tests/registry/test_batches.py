"""Files and batches: through OpenAI's SDK, and in the store under crashes."""

import gzip
import json
import random
import time
from collections import Counter

import openai
import pytest

from app.config import parse_config
from app.errors import InvalidRequest, ModelFault
from app.registry.batches import lifecycle, store
from app.registry.batches.records import BatchJob, LineResult, result_line
from app.registry.storage import Storage
from tests.registry.in_process import MODELS, bearer, json_lines, serving
from tests.servers import eventually

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}


def line(custom_id, body=CHAT, url="/v1/chat/completions", **fields):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body} | fields).encode()


def sdk(admin, key="admin"):
    """It holds every reply to the SDK's own types."""
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{admin.base_url}/v1", http_client=admin, **options)


def start(client, content, endpoint="/v1/chat/completions", **options):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    options = {"completion_window": "24h"} | options
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


def finish(client, batch):
    """Returns the ended batch, its results and its errors."""
    ended = ("completed", "cancelled", "expired", "failed")
    eventually(lambda: client.batches.retrieve(batch.id).status in ended, pause=0.02)
    batch = client.batches.retrieve(batch.id)
    files = batch.output_file_id, batch.error_file_id
    return batch, *(json_lines(client.files.content(each).content) if each else [] for each in files)


def test_a_finished_line_is_counted_even_if_its_ingress_never_saves_again(admin):
    finish(client := sdk(admin), start(client, b"\n".join(line(str(n)) for n in range(5))))
    assert [row["requests"] for row in admin.registry.stores.usage.query("0", "9", None, None)] == [5]


def test_files_are_listed_in_pages_read_back_whole_and_deleted(admin, tmp_path):
    client, content = sdk(admin), random.Random(0).randbytes(3 * 2**20 + 1)
    ids = [client.files.create(file=(f"数据 {n}.jsonl", content[n:]), purpose="batch").id for n in range(3)]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == ids
    assert (client.files.retrieve(ids[1]).filename, client.files.content(ids[0]).content) == (
        "数据 1.jsonl",
        content,
    )
    assert all(client.files.delete(each).deleted for each in ids)
    assert (list(client.files.list()), list(tmp_path.glob("state/[fu]*/*"))) == ([], [])


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_a_listing_goes_on_after_a_file_that_was_deleted(admin, order):
    files, seen = sdk(admin).files, []
    ids = [files.create(file=("a", b"a"), purpose="batch").id for _ in range(5)]
    for file in files.list(limit=2, order=order):
        seen.append(file.id)
        if len(seen) % 2 == 0:
            files.delete(file.id)
    assert seen == (ids if order == "asc" else ids[::-1])
    assert [file.id for file in files.list(order="asc")] == ids[::2]


@pytest.mark.parametrize("route", ["/v1/files", "/v1/batches"])
def test_an_unknown_cursor_is_refused(admin, route):
    assert admin.get(route, params={"after": "other"}).json()["error"]["param"] == "after"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((f"{line(1).decode()}\r\n".encode(each), "UTF-16") for each in ("utf-16", "utf-16-be", "utf-32")),
        (gzip.compress(line(1)), "compressed"),
        (b"[" + line(1) + b",\n" + line(2) + b"]", "JSON array"),
        (json.dumps(json.loads(line(1)), indent=2).encode(), "indented"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_json_lines_fails_as_a_whole(admin, content, cause):
    batch, results, errors = finish(client := sdk(admin), start(client, content))
    assert (batch.status, results, errors) == ("failed", [], [])
    assert cause in batch.errors.data[0].message


def test_files_and_batches_belong_to_their_key(admin):
    mine, theirs = (sdk(admin, admin.post("/v1/keys", json={"name": name}).json()["key"]) for name in "ab")
    batch, _, _ = finish(mine, start(mine, line("1")))
    assert (list(theirs.files.list()), list(theirs.batches.list())) == ([], [])
    for call in (
        lambda: theirs.files.content(batch.output_file_id),
        lambda: theirs.files.delete(batch.input_file_id),
        lambda: theirs.batches.cancel(batch.id),
        lambda: theirs.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        ),
    ):
        with pytest.raises(openai.NotFoundError):
            call()
    assert [row["key"] for row in admin.get("/v1/usage").json()["data"]] == ["a"]


def test_a_keys_files_have_a_limit_and_another_site_cannot_fill_it(tmp_path):
    with serving(tmp_path, max_files_mib=1) as admin:
        upload = lambda **options: admin.post("/v1/files", files={"file": ("a", bytes(600_000))}, **options)  # noqa: E731
        assert [upload().status_code for _ in range(2)] == [200, 413]
        del admin.headers["Authorization"]
        assert upload(headers={"Sec-Fetch-Site": "cross-site", "Origin": "https://a.test"}).status_code == 403
        assert upload(headers=bearer("unused")).status_code == 200


def test_a_bad_line_fails_alone(admin):
    lines = {
        b"\xef\xbb\xbf" + line("with a mark"): None,
        b"{broken": "Line 2: It is not JSON",
        b"   ": None,
        line("streamed", CHAT | {"stream": True, "stream_options": {"include_usage": True}}): None,
        b"[1]": "Line 5: It must be a JSON object",
        line(None): "Line 6: It needs a 'custom_id'",
        line("streamed"): "Line 7: Its 'custom_id' is also that of line 4",
        line("elsewhere", url="/v1/keys"): "Line 8: Its 'url' must be",
        line("get", method="GET"): "Line 9: Its 'method'",
        line("no body", "text"): "Line 10: It needs a 'body'",
        b'{"custom_id": "caf\xe9"}': "Line 11: It is not JSON in UTF-8",
        line("no model", CHAT | {"model": "missing"}): "There is no model 'missing'",
        line("hot", CHAT | {"temperature": 9}): "'temperature'",
        line(7, url="/chat/completions"): None,
    }
    client = sdk(admin)
    batch, results, errors = finish(client, start(client, b"\r\n".join(lines), metadata={"job": "nightly"}))
    assert [result["custom_id"] for result in results] == ["with a mark", "streamed", 7]
    assert {result["response"]["body"]["choices"][0]["message"]["content"] for result in results} == {"Hello"}
    for error, cause in zip(errors, filter(None, lines.values()), strict=True):
        assert (error["error"] or error["response"]["body"]["error"])["message"].startswith(cause)
    assert batch.request_counts.to_dict() == {"total": 13, "completed": 3, "failed": 10}
    assert (batch.status, batch.metadata) == ("completed", {"job": "nightly"})


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("/v1/embeddings", {"model": "embed", "input": "Hi"}, "data"),
        ("/v1/responses", {"model": "auto", "input": "Hi"}, "output"),
        ("/v1/messages", CHAT | {"max_tokens": 5}, "content"),
        ("/classify", {"model": "auto", "input": "Hi"}, "labels"),
    ],
)
def test_other_endpoints(admin, endpoint, body, field):
    _, [result], _ = finish(client := sdk(admin), start(client, line("1", body, endpoint), endpoint))
    assert result["response"]["body"][field]


def test_an_empty_file_fails_and_a_server_error_is_tried_again(admin):
    batch, _, _ = finish(client := sdk(admin), start(client, b"\n"))
    assert (batch.status, batch.errors.data[0].message) == ("failed", "The input file is empty.")
    admin.backend.failures["chat"] = ModelFault("NaN")
    _, _, [error] = finish(client, start(client, line("1")))
    assert (error["response"]["status_code"], len(admin.backend.requests)) == (500, 3)


@pytest.mark.parametrize("ending", ["cancel", "revoke", "expire"])
def test_a_batch_that_ends_early_keeps_its_results_and_names_the_rest(admin, ending):
    created = admin.post("/v1/keys", json={"name": "slow", "requests_per_minute": 4}).json()
    client, owner = sdk(admin, created["key"]), next(iter(admin.registry.gateway.view.catalog.keys))
    window = "2s" if ending == "expire" else "24h"
    batch = start(client, b"\n".join(line(str(n)) for n in range(10)), completion_window=window)
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)  # half of its rate
    if ending == "revoke":
        admin.delete("/v1/keys/slow")
        eventually(lambda: admin.registry.stores.batches.get(owner, batch.id).status == "cancelled")
        return
    if ending == "cancel":
        assert client.batches.cancel(batch.id).status == "cancelling"
    batch, results, errors = finish(client, batch)
    assert (len(results), len(errors)) == (2, 8)
    assert {error["error"]["code"] for error in errors} == {f"batch_{batch.status}"}


def add_batch(stores, name, owner, count):
    stores.uploads.write(name, 0, 0, b"\n".join(line(str(n)) for n in range(count)))
    file = stores.files.add_upload(owner, name, "in.jsonl", "batch", None)
    fields = {"endpoint": "/v1/chat/completions", "completion_window": "24h", "created_at": 0}
    expiry = int(time.time()) + 3600
    stores.batches.create(
        BatchJob(id=name, owner=owner, caller=owner, input_file_id=file.id, expires_at=expiry, **fields)
    )


@pytest.mark.parametrize("seed", range(3))
def test_no_line_is_lost_or_doubled_whatever_crashes(tmp_path, monkeypatch, seed):
    rng, config = random.Random(seed), parse_config({"models": MODELS})
    monkeypatch.setattr(lifecycle, "_PAGE_LINES", 7)
    monkeypatch.setattr(store, "_LINES_PER_KEY", 5)
    write = BatchJob.write

    def write_or_crash(batch, connection):
        write(batch, connection)
        if rng.random() < 0.2:
            raise KeyboardInterrupt

    add_batch(stores := Storage(config, tmp_path), "b", "api", 60)
    monkeypatch.setattr(BatchJob, "write", write_or_crash)
    running = {"one": {}, "two": {}}
    while stores.batches.get("api", "b").status != "completed":
        ingress, own = rng.choice(list(running.items()))
        done = [key for key in own if rng.random() < 0.6]
        results = [LineResult(key, "completed", result_line(own[key].custom_id, {})) for key in done]
        try:
            stores.batches.advance()
            assignment = stores.batches.exchange(ingress, results, dict.fromkeys(own.keys() - done, 1))
        except KeyboardInterrupt:
            stores = Storage(config, tmp_path)
            continue
        kept = {key: each for key, each in own.items() if key not in done}
        running[ingress] = {} if rng.random() < 0.1 else kept | {each.id: each for each in assignment.lines}

    batch = stores.batches.get("api", "b")
    results = json_lines((tmp_path / "files" / batch.output_file_id).read_bytes())
    assert [result["custom_id"] for result in results] == list(map(str, range(60)))
    assert batch.counts["completed"] == 60


def test_each_key_has_its_own_lines_in_flight_and_a_silent_ingress_loses_them(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LINES_PER_KEY", 6)
    stores = Storage(parse_config({"models": MODELS}), tmp_path)
    for name, owner in (("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")):
        add_batch(stores, name, owner, 20)
    stores.batches.advance()

    def take(ingress, running=()):
        return {each.id for each in stores.batches.exchange(ingress, [], dict.fromkeys(running, 1)).lines}

    held = take("one")
    assert Counter(batch for batch, _ in held) == {"a1": 2, "a2": 2, "a3": 2, "b1": 6}
    monkeypatch.setattr(store, "LEASE_S", 0)
    assert not held & take("two")
    assert not take("one", held)
    assert take("two") == held


def test_a_batch_names_every_line_though_its_file_is_deleted_and_it_is_cancelled_at_once(tmp_path):
    add_batch(stores := Storage(parse_config({"models": MODELS}), tmp_path), "b", "api", 5)
    stores.files.delete("api", stores.batches.cancel("api", "b").input_file_id)
    while stores.batches.has_work:
        stores.batches.advance()
    [errors] = (tmp_path / "files").iterdir()
    assert [row["error"]["code"] for row in json_lines(errors.read_bytes())] == ["batch_cancelled"] * 5


def test_unfinished_batches_count_towards_a_keys_space(tmp_path):
    stores = Storage(parse_config({"models": MODELS, "max_files_mib": 1}), tmp_path)
    add_batch(stores, "first", "api", 4000)
    with pytest.raises(InvalidRequest, match="max_files_mib"):
        stores.batches.create(stores.batches.get("api", "first").model_copy(update={"id": "second"}))


def test_the_admin_can_clear_up_after_a_revoked_key(admin):
    sdk(admin, admin.post("/v1/keys", json={"name": "gone"}).json()["key"]).files.create(
        file=b"x", purpose="batch"
    )
    admin.delete("/v1/keys/gone")
    assert [sdk(admin).files.delete(file.id).deleted for file in sdk(admin).files.list()] == [True]
