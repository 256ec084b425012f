import pytest

from app import sources
from app.errors import LoadError
from tests.servers import MINILM


def test_a_name_beside_a_folder_of_that_name_is_never_taken_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not sources.is_local("adapters/sql")

    (tmp_path / "adapters/sql").mkdir(parents=True)
    assert sources.fetch("adapters/sql") == tmp_path / "adapters/sql"
    assert sources.resolve_revision("adapters/sql", None) is None
    with pytest.raises(LoadError, match=r"no folder .*adapters/slq"):
        sources.fetch("adapters/slq")


@pytest.mark.parametrize(
    ("source", "local"),
    [
        ("model.gguf", True),
        ("org/model.gguf", True),
        ("org/repo/model.gguf", True),
        ("./org/repo:model.gguf", True),
        (":model.gguf", True),
        ("org/repo:model.gguf", False),
        ("org/repo:q8/model.gguf", False),
    ],
)
def test_a_gguf_file_is_on_the_hub_only_if_a_colon_names_its_repository(source, local):
    assert sources.is_local(source) == local


def test_a_hub_model_is_fetched_at_the_resolved_commit():
    commit = sources.resolve_revision(MINILM, None)
    folder = sources.fetch(MINILM, commit)

    assert folder.name == commit
    assert (folder / "model.safetensors").is_file()


def test_a_fingerprint_follows_content_and_settings_but_not_location(tmp_path):
    for name, content in {"a": b"weights", "b": b"weights", "c": b"weightz"}.items():
        (tmp_path / name).write_bytes(content)
    a, b, c = (sources.fingerprint([tmp_path / name], "float32") for name in "abc")

    assert a == b != c
    assert a != sources.fingerprint([tmp_path / "a"], "float16")
