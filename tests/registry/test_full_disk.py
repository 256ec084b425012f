"""The limits on what is stored, and a full disk. That is simulated, because mounting one needs root."""

import asyncio
import json
from contextlib import contextmanager, suppress

import openai
import pytest

from app.config import parse_config
from app.errors import RequestTooLarge
from app.registry.batches.records import BatchJob, LineResult, result_line
from app.registry.database import Database
from app.registry.disk_space import RESERVE_FILE, DiskSpace
from app.registry.storage import Storage
from tests.registry.in_process import MODELS, json_lines
from tests.registry.test_batches import add_batch, sdk
from tests.registry.test_versions import push

SIZE = 16 * 2**20


class Disk:
    """A disk on which a transaction fails unless its journal has room."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.taken_by_others = folder, 0
        write = Database.write

        @contextmanager
        def write_if_room(database, **options):
            with write(database, **options) as connection:
                yield connection
                if self.free <= 0:
                    raise OSError(28, "No space left on device")

        monkeypatch.setattr(DiskSpace, "_measure", lambda _: (SIZE, max(0, self.free)))
        monkeypatch.setattr(Database, "write", write_if_room)

    @property
    def free(self):
        free = SIZE - self.taken_by_others
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):
                free -= path.stat().st_size * path.is_file()
        return free

    def fill(self):
        self.taken_by_others += self.free


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def answer(stores, size):
    """Gives each of the next lines a result of this size."""
    lines = stores.batches.exchange("ingress", [], {}).lines
    results = [LineResult(each.id, "completed", result_line(each.custom_id, "x" * size)) for each in lines]
    stores.batches.exchange("ingress", results, {})


def test_a_full_disk_is_named_takes_nothing_and_can_be_freed(admin, disk):
    for value in range(3):
        push(admin, value)
    admin.post("/v1/keys", json={"name": "team"})
    file = sdk(admin).files.create(file=b"x", purpose="batch")
    admin.registry.scan()
    disk.fill()
    admin.registry.scan()
    assert push(admin, 5).status_code == 503
    with pytest.raises(openai.InternalServerError, match="No space left"):
        sdk(admin).files.create(file=b"x", purpose="batch")
    for method, path, body in [
        ("DELETE", "/v1/keys/team", None),
        ("POST", "/v1/adapters/sql/rollback", None),
        ("POST", "/v1/adapters/sql/prune", {"versions": [3]}),
        ("DELETE", f"/v1/files/{file.id}", None),
        ("DELETE", "/v1/adapters/sql", None),
    ]:
        admin.request(method, path, json=body).raise_for_status()
        disk.fill()
    assert "is full" in admin.get("/status").json()["warnings"][0]
    assert (disk.folder / "state" / RESERVE_FILE).stat().st_size > 0


def test_a_batch_leaves_room_and_when_cancelled_on_a_full_disk_keeps_its_results(tmp_path, disk):
    add_batch(stores := Storage(parse_config({"models": MODELS}), tmp_path), "b", "api", 1000)
    stores.batches.advance()
    asyncio.run(stores.scan())
    with pytest.raises(Exception, match="No space left"):
        while True:
            answer(stores, 50_000)
    assert disk.free >= SIZE // 16
    disk.fill()
    completed = stores.batches.cancel("api", "b").counts["completed"]
    stores.batches.advance()
    batch = stores.batches.get("api", "b")
    output, errors = (
        json_lines((tmp_path / "files" / each).read_bytes())
        for each in (batch.output_file_id, batch.error_file_id)
    )
    assert (batch.status, len(output)) == ("cancelled", completed)
    assert [row["custom_id"] for row in output + errors] == list(map(str, range(1000)))


def test_results_count_towards_a_keys_limit_as_they_are_saved(tmp_path):
    stores = Storage(parse_config({"models": MODELS, "max_files_mib": 1}), tmp_path)
    add_batch(stores, "b", "api", 1000)
    while stores.batches.has_work:
        stores.batches.advance()
        answer(stores, 10_000)
    batch = stores.batches.get("api", "b")
    assert (batch.status, batch.counts["completed"]) == ("cancelled", 128)
    [error, *_] = (tmp_path / "files" / batch.error_file_id).read_bytes().splitlines()
    assert "max_files_mib" in json.loads(error)["error"]["message"]


def test_so_do_the_errors_of_lines_that_are_no_requests(tmp_path):
    stores = Storage(parse_config({"models": MODELS, "max_files_mib": 1}), tmp_path)
    stores.files.write_upload("api", "u", 0, b"x\n" * 20_000)
    file = stores.files.add_upload("api", "u", "in.jsonl", "batch", None)
    fields = {"endpoint": "/classify", "completion_window": "24h", "created_at": 0, "expires_at": 0}
    stores.batches.create(BatchJob(id="b", owner="api", caller="api", input_file_id=file.id, **fields))
    stores.batches.advance()
    assert "max_files_mib" in stores.batches.get("api", "b").error
    assert (tmp_path / "state.db").stat().st_size < 2**18


def test_uploads_count_together_while_they_arrive(tmp_path):
    stores, chunk = Storage(parse_config({"models": MODELS, "max_files_mib": 1}), tmp_path), bytes(600_000)
    for owner in "ab":
        stores.files.write_upload(owner, owner, 0, chunk)
    for upload, offset in {"a": len(chunk), "second": 0}.items():
        with pytest.raises(RequestTooLarge):
            stores.files.write_upload("a", upload, offset, chunk)
    stores.uploads.discard("a")
    stores.files.write_upload("a", "second", 0, chunk)
