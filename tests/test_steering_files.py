"""Steering files, and the config that names them."""

import numpy as np
import pytest

from app.config import SteeringConfig, parse_config
from app.errors import ConfigError, LoadError
from app.sources import hub
from app.sources.steering_files import Direction, read_direction, write_direction
from tests.steering import save_control_vector

SHAPE = (4, 6)
VECTORS = np.arange(24, dtype=np.float32).reshape(SHAPE)


def read(path, **options):
    return read_direction(SteeringConfig(source=str(path), **options), SHAPE)


def test_a_matrix_is_read_as_it_is_and_its_sites_enter_its_hash(tmp_path):
    VECTORS.tofile(path := tmp_path / "vectors.bin")
    assert (read(path).vectors.tolist(), read(path).sites) == (VECTORS.tolist(), ("ffn",))
    both = [read(path, sites=sites).digest for sites in (["ffn", "attention"], ["attention", "ffn"])]
    assert both[0] == both[1] != read(path).digest


def test_a_control_vector_counts_layers_from_zero_and_may_leave_some_out(tmp_path):
    tensors = {"direction.3": VECTORS[3], "direction.1": VECTORS[1], "direction.1.more": VECTORS[2]}
    direction = read(save_control_vector(tmp_path / "a.gguf", tensors))
    assert direction.sites == ("residual",)
    np.testing.assert_array_equal(direction.vectors, [[0] * 6, VECTORS[1] + VECTORS[2], [0] * 6, VECTORS[3]])


@pytest.mark.parametrize(("name", "site"), [("a.gguf", "residual"), ("a.f32", "ffn")])
def test_what_is_written_is_read_back(tmp_path, name, site):
    direction = Direction(VECTORS * np.float32([[0], [1], [0], [1]]), (site,))
    write_direction(tmp_path / name, direction, "llama")
    assert read(tmp_path / name).digest == direction.digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((5, 6), "f4").tobytes(), r"shape \[5, 6\], but .* \[4, 6\]"),
        (np.ones((4, 7), "f4").tobytes(), r"shape \[4, 7\], but .* \[4, 6\]"),
        (np.ones(7, "f4").tobytes(), r"shape \[7\], but .* \[4, 6\]"),
        (b"", r"shape \[0, 6\]"),
        (b"hello", r"5 bytes.*\[4, 6\]"),
        (np.where(VECTORS == 13, np.nan, VECTORS).tobytes(), "NaN or infinity in layer 2"),
        (b"GGUF\3\0\0\0\1", "no whole GGUF file"),
    ],
    ids=["layers", "hidden", "neither", "empty", "text", "nan", "cut short"],
)
def test_a_bad_matrix_is_refused(tmp_path, content, message):
    (tmp_path / "a.f32").write_bytes(content)
    with pytest.raises(LoadError, match=message):
        read(tmp_path / "a.f32")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"direction.4": VECTORS[0]}, {}, r"shape \[5, 6\], but .* \[4, 6\]"),
        ({"direction.3": VECTORS[0, :5]}, {}, r"shape \[4, 5\], but .* \[4, 6\]"),
        ({"direction.0": VECTORS[0]}, {}, "start at layer 1"),
        ({"direction.1": VECTORS}, {}, "no float32 vector"),
        ({"direction.1": VECTORS[1] * np.inf}, {}, "NaN or infinity in layer 1"),
        ({"token_embd.weight": VECTORS}, {}, "no control vector.*token_embd"),
        ({}, {}, "no tensors"),
        ({"direction.1": VECTORS[1]}, {"glp.mode": "project"}, "can only be added"),
    ],
)
def test_a_bad_control_vector_is_refused(tmp_path, tensors, metadata, message):
    with pytest.raises(LoadError, match=message):
        read(save_control_vector(tmp_path / "a.gguf", tensors, **metadata))


def test_a_control_vector_takes_no_sites_and_must_be_whole(tmp_path):
    path = save_control_vector(tmp_path / "a.gguf", {"direction.1": VECTORS[1]})
    with pytest.raises(LoadError, match="takes no `sites`"):
        read(path, sites=["attention"])
    whole = path.read_bytes().rstrip(b"\0")
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(LoadError):
            read(path)


def test_a_source_is_a_path_or_a_file_on_the_hub(tmp_path, monkeypatch):
    VECTORS.tofile(path := tmp_path / "a.f32")
    files = {("org/repo", "sub/a.f32"): path}
    monkeypatch.setattr(hub, "download", lambda repo, file, revision: files[repo, file])
    assert read("org/repo:sub/a.f32").digest == read(path).digest
    with pytest.raises(LoadError, match=r"There is no file .*org/a\.f32"):
        read("org/a.f32")


@pytest.mark.parametrize(
    ("adapter", "route", "message"),
    [
        ({"lnog": 1}, {}, "'sql' steers with 'lnog', but the directions of 'chat' are: long"),
        ({}, {"model": "sql", "params": {"steering": {"x": 1}}}, "'auto' steers with 'x'"),
        ({}, {"fallbacks": ["other"], "params": {"steering": {"long": 1}}}, "of 'other' are: none"),
        ({"long": float("nan")}, {}, "sql.steering.long: Input should be"),
    ],
)
def test_defaults_must_be_directions_of_their_models(adapter, route, message):
    generator = {"kind": "generator", "source": "org/base"}
    own = {"steering": {"long": "a.gguf"}, "adapters": {"sql": {"source": "org/sql", "steering": adapter}}}
    router = {"kind": "router", "source": "org/router", "default": {"model": "chat"} | route}
    with pytest.raises(ConfigError, match=message):
        parse_config({"models": {"chat": generator | own, "other": generator, "auto": router}})
