import pytest

from app.config import parse_config
from app.errors import ConfigError

CHAT = {"kind": "generator", "source": "org/base", "adapters": {"sql": "org/sql"}}
EMBED = {"kind": "embedder", "source": "org/embedder"}
ROUTER = {"kind": "router", "source": "org/router"}


def test_an_adapter_is_served_by_its_bases_deployment():
    config = parse_config({"models": {"chat": CHAT, "auto": ROUTER | {"default": "sql"}}})
    assert config.owners == {"chat": "chat", "sql": "chat", "auto": "auto"}


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({}, "args.models: Dictionary should have at least 1 item"),
        (
            {"chat": CHAT | {"adaptors": {}}},
            "args.models.chat: unknown key 'adaptors' (did you mean 'adapters'?)",
        ),
        (
            {"chat": CHAT | {"threads": "2"}},
            "args.models.chat.threads: Input should be a valid integer, not '2'",
        ),
        ({"chat": {"kind": "generator"}}, "args.models.chat.source: Field required"),
        (
            {"chat": CHAT | {"kind": "llm"}},
            "args.models.chat: 'kind' must be one of generator, embedder, reranker, router, remote",
        ),
        ({"a b": CHAT}, "args.models.a b"),
        ({"ingress": CHAT}, "the name 'ingress' is reserved"),
        ({"chat": CHAT, "sql": EMBED}, "the name 'sql' is used twice"),
        ({"chat": CHAT, "auto": ROUTER | {"default": "chta"}}, "which is no model (did you mean 'chat'?)"),
        ({"embed": EMBED, "auto": ROUTER | {"default": "embed"}}, "'embed', which cannot generate text"),
        ({"chat": CHAT, "auto": ROUTER | {"routes": {"x": "sql"}}}, "'routes' needs a 'default'"),
        ({"auto": {"kind": "router"}}, "a router needs a 'source', or the name of a 'classifier'"),
        ({"embed": EMBED, "auto": {"kind": "router", "classifier": "embed"}}, "which does not classify"),
        ({"a": ROUTER | {"default": "b"}, "b": ROUTER | {"default": "a"}}, "routers form a cycle: a → b → a"),
    ],
)
def test_a_mistake_is_named_with_its_path(models, message):
    with pytest.raises(ConfigError) as caught:
        parse_config({"models": models})
    assert message in caught.value.message


def test_an_alias_mixes_vector_spaces_only_if_it_is_told_to():
    models = {"old": EMBED, "rounded": EMBED | {"quantization": "int8"}, "new": EMBED | {"source": "org/new"}}
    aliases = {"same": {"old": 1, "rounded": 1}, "idle": {"old": 1, "new": 0}, "mixed": {"old": 9, "new": 1}}
    with pytest.raises(ConfigError, match="'mixed' would split its requests"):
        parse_config({"models": models, "aliases": aliases})
    assert parse_config({"models": models, "aliases": aliases, "mixed_vector_aliases": ["mixed"]}).aliases
