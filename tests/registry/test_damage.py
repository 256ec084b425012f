"""Uploads that are damaged or cut short, and saved state that lacks its files."""

import io
import random
import shutil
import tarfile
import zipfile

import httpx
import pytest

from app.errors import LoadError, RequestTooLarge
from app.registry.unpacking import unpack
from tests.registry.in_process import adapter_files, serving, zipped
from tests.registry.test_batches import sdk
from tests.registry.test_versions import ROUTER, push, served, stored

FILES = adapter_files(1) | {"chat_template.jinja": b"{{ messages }}", "tokenizer.json": b"{}"}


def packed(kind):
    buffer = io.BytesIO()
    if isinstance(kind, int):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in FILES.items():
                archive.writestr(zipfile.ZipInfo(name), content, kind)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{kind}") as archive:
            for name, content in FILES.items():
                (entry := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def unpacked(folder, data):
    """Returns the files, or None if the upload is refused."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "in").write_bytes(data)
    try:
        unpack("adapter", [("", folder / "in")], folder / "out", 2**24, lambda size: None)
    except (LoadError, RequestTooLarge):
        return None
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


@pytest.mark.parametrize("kind", ["", "gz", "bz2", "xz", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_flipped_bit_or_a_cut_is_refused_unless_it_changes_nothing(tmp_path, kind):
    data, rng = packed(kind), random.Random(0)
    assert unpacked(tmp_path, data) == FILES
    if kind == "":  # a plain tar file has checksums only for its headers
        bits, cuts = range(8 * 2048, 8 * 2560), range(0, 4097, 128)
    else:
        bits, cuts = range(8 * len(data)), range(0, len(data), 16)
    for bit in rng.sample(bits, 300):
        assert unpacked(tmp_path, flipped(data, bit)) in (None, FILES), bit
    for size in cuts:
        assert unpacked(tmp_path, data[:size]) is None, size


def test_a_form_that_is_cut_short_is_refused(admin, tmp_path):
    request = httpx.Request("PUT", "/", files=[("files", each) for each in FILES.items()])
    body, headers = request.read(), {"Content-Type": request.headers["Content-Type"]}
    for size in (len(body) - 10, body.index(b"tokenizer.json"), body.index(b"messages")):
        reply = admin.put("/v1/adapters/sql", content=body[:size], headers=headers)
        assert (reply.status_code, "cut short" in reply.text, stored(tmp_path)) == (400, True, [])
    assert admin.put("/v1/adapters/sql", content=body, headers=headers).status_code == 200


WEIGHTS = FILES["adapter_model.safetensors"]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("safetensors", WEIGHTS[:-1]),
        ("safetensors", WEIGHTS + b"\0"),
        ("safetensors", WEIGHTS.replace(b"[64]", b"[60]")),
        ("bin", packed(zipfile.ZIP_STORED).replace(b"messages", b"massages")),
    ],
    ids=["cut", "longer", "shape", "checksum"],
)
def test_damaged_weights_are_refused(admin, suffix, content):
    for path, files in {
        "adapters/sql": {"adapter_config.json": b"{}", f"adapter_model.{suffix}": content},
        "routers/auto": ROUTER | {f"pytorch_model.{suffix}": content},
    }.items():
        reply = admin.put(f"/v1/{path}", content=zipped(files))
        assert (reply.status_code, f"_model.{suffix} is damaged" in reply.text) == (400, True), reply.text


def test_a_database_without_its_folders_names_what_is_missing_until_it_is_back(tmp_path):
    with serving(tmp_path) as admin:
        digests = [push(admin, value).json()["versions"][-1]["digest"] for value in (1, 2)]
        file = sdk(admin).files.create(file=b"x", purpose="batch")
    (tmp_path / "versions" / digests[0] / "adapter_config.json").unlink()
    shutil.rmtree(tmp_path / "versions" / digests[1])
    shutil.rmtree(tmp_path / "files")
    with serving(tmp_path) as admin:
        status = admin.get("/status").json()
        for name, warning in zip((file.id, "'sql@1'", "'sql@2'"), status["warnings"], strict=True):
            assert name in warning
        assert status["models"]["chat"]["adapter_states"]["sql"]["state"] == "failed"
        assert "missing or incomplete" in admin.post("/v1/adapters/sql/rollback").text
        assert push(admin, 2).json()["version"] == 2
        assert len(admin.get("/status").json()["warnings"]) == 2
        assert served(admin, "sql").target.adapter.digest == digests[1]
