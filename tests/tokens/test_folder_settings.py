"""A fine-tune's tokens, against the transformers tokenizer that it was trained with.

Each case changes a base model's tokenizer at random, saves it in one of the ways that trainers do, and
names the adapter in one of the ways that users do.
"""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig, GPT2Tokenizer, LlamaTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from app.cli.uploading import model_files
from app.errors import InvalidRequest, LoadError
from app.messages import ChatPrompt, TextPrompt, Tool
from app.registry.unpacking import unpack
from app.sources.adapter_files import adapter_digest, adapter_tokenizer_files
from app.sources.pushed import folder_digest
from app.sources.tokenizer_files import tokenizer_files
from app.text.loading import TokenizerLoader

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATES = [TURNS, "{{ bos_token }}" + TURNS, "### {{ messages[-1].content }}{{ pad_token }}"]
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}<tool_call>" + TURNS
TEXTS = ["hi", " hi <brand>\n<plain> x", "<|turn|>hi<|end|>"]
CHATS = [
    [{"role": "user", "content": "hi <brand> <plain><spare>"}],
    [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<brand>"}],
]
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
SAMPLING = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "repetition_penalty": 1.5}


def base_tokenizer(draw):
    if draw.random() < 0.5:
        pieces = ["<unk>", "<s>", "</s>", *bytes_to_unicode().values(), "hi"]
        kind, names = GPT2Tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    else:
        pieces = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            "\u2581",
            "h",
            "i",
            "hi",
        ]
        kind, names = LlamaTokenizer, {}
    tokenizer = kind({piece: index for index, piece in enumerate(pieces)}, [("h", "i")], **names)
    tokenizer.add_tokens(["<|turn|>", "<|end|>", "<spare>"], special_tokens=True)
    tokenizer.add_bos_token, tokenizer.chat_template = draw.random() < 0.5, draw.choice(TEMPLATES)
    return tokenizer


def fine_tune(tokenizer, draw):
    """Change a tokenizer, and return the names of the files that are enough to tell how."""
    changes = draw.sample(
        ["template", "tools", "eos", "pad", "bos", "add eos", "special", "plain"], draw.randint(0, 3)
    )
    if "template" in changes:
        tokenizer.chat_template = draw.choice(TEMPLATES)
    if "tools" in changes:
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": WITH_TOOLS}
    if "eos" in changes:
        tokenizer.eos_token = "<|end|>"
    if "pad" in changes:
        tokenizer.pad_token = "<unk>"
    if "bos" in changes:
        tokenizer.add_bos_token = not tokenizer.encode("")
    if "add eos" in changes:
        tokenizer.add_eos_token = True
    if "special" in changes:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<brand>"]})
    if "plain" in changes:
        tokenizer.add_tokens(["<plain>"])
    needed = {"tokenizer.json"} if {"bos", "add eos", "special", "plain"} & {*changes} else set()
    needed |= {"tokenizer_config.json"} if {"eos", "pad"} & {*changes} else set()
    return needed | ({"template"} if {"template", "tools"} & {*changes} else set())


def save_adapter(folder, tokenizer, needed, draw):
    """Save all of a tokenizer, or at least what is needed of it. Returns a folder that a user may name."""
    as_jinja = draw.random() < 0.7
    tokenizer.save_pretrained(folder, save_jinja_files=as_jinja)
    if draw.random() < 0.5:
        template_files = (
            {"chat_template.jinja", "additional_chat_templates"} if as_jinja else {"tokenizer_config.json"}
        )
        needed |= template_files if "template" in needed else set()
        for path in folder.iterdir():
            if path.name not in needed and draw.random() < 0.7:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    if draw.random() < 0.3:
        (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()))
    inner = folder / draw.choice([".", "sft"])
    inner.mkdir(exist_ok=True)
    (folder / "training_args.bin").touch()
    (inner / "adapter_config.json").write_text("{}")
    (inner / "adapter_model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    return draw.choice([folder, inner])


def save_generation_config(folder, draw, eos_token_id):
    fields = {key: value * draw.choice([1, 2]) for key, value in SAMPLING.items() if draw.random() < 0.5}
    config = GenerationConfig(do_sample=True, eos_token_id=eos_token_id, **fields)
    config.save_pretrained(folder)
    return fields


def pushed(source, folder):
    unpack("adapter", list(model_files("adapter", source).items()), folder, 2**20, lambda size: None)
    assert folder_digest(folder) == adapter_digest(folder) == adapter_digest(source)
    return folder


def assert_same_tokens(ours, theirs):
    assert [ours.encode(TextPrompt(text)) for text in TEXTS] == theirs(TEXTS)["input_ids"]
    for chat in CHATS:
        assert ours.encode(ChatPrompt(chat)) == theirs.apply_chat_template(chat)["input_ids"]
    if isinstance(theirs.chat_template, dict):
        wanted = theirs.apply_chat_template(CHATS[0], [{"type": "function", "function": TOOL}])["input_ids"]
        assert ours.encode(ChatPrompt(CHATS[0], tools=(Tool(**TOOL),))) == wanted


@pytest.mark.parametrize("seed", range(100))
def test_random_settings(tmp_path, seed):
    draw, base, out = random.Random(seed), tmp_path / "base", tmp_path / "out"
    base_tokenizer(draw).save_pretrained(base)
    theirs, ends = AutoTokenizer.from_pretrained(base), {2, 1}
    sampling = save_generation_config(base, draw, [1])
    loader = TokenizerLoader(base, len(theirs))
    assert_same_tokens(loader.base, theirs)
    assert (loader.base.eos_tokens, loader.defaults().sampling) == (ends, sampling)

    source = save_adapter(out, theirs, fine_tune(theirs, draw), draw)
    if draw.random() < 0.5:
        sampling, ends = sampling | save_generation_config(out, draw, 0), ends | {0}
    files = adapter_tokenizer_files(draw.choice([source, pushed(source, tmp_path / "version")]))
    ours, _ = loader.load(files, len(theirs))
    assert_same_tokens(ours, theirs)
    assert (ours.eos_tokens, loader.defaults(files).sampling) == (ends | {theirs.eos_token_id}, sampling)


@pytest.fixture
def loader(tmp_path):
    tokenizer = base_tokenizer(random.Random(1))
    tokenizer.add_bos_token, tokenizer.chat_template = False, TURNS
    tokenizer.save_pretrained(tmp_path / "base")
    return TokenizerLoader(tmp_path / "base", len(tokenizer))


def files_of(folder, **contents):
    paths = {f"{name}.json": folder / f"{name}.json" for name in contents}
    for path, content in zip(paths.values(), contents.values(), strict=True):
        path.write_text(json.dumps(content), "utf-8-sig")
    return paths


def test_files_that_transformers_cannot_load_alone_change_the_bases_tokenizer(loader, tmp_path):
    size = loader.base.vocabulary.size
    files = files_of(tmp_path, tokenizer_config={"add_bos_token": True}, added_tokens={"<brand>": size})
    assert loader.load(files, size + 1)[0].encode(TextPrompt("<brand>")) == [1, size]
    assert loader.base.encode(TextPrompt("<s>")) == [1] and len(loader.base.encode(TextPrompt("<brand>"))) > 1
    with pytest.raises(LoadError, match="gives '<brand>' the id 9999"):
        loader.load(files_of(tmp_path, added_tokens={"<brand>": 9999}), 10_000)


def test_the_bases_turn_tokens_stay_text_under_an_adapters_template(loader, tmp_path):
    files = files_of(tmp_path, chat_template={"chat_template": "{{ messages[0].content }}"})
    tokenizer, _ = loader.load(files, loader.base.vocabulary.size)
    ids = tokenizer.encode(ChatPrompt([{"role": "user", "content": "<|turn|>"}]))
    assert len(ids) > 1 and tokenizer.vocabulary.decode(ids) == "<|turn|>"


def test_a_tokenizer_that_merely_lies_beside_an_adapter_is_not_its_own(tmp_path):
    files_of(tmp_path, tokenizer_config={})
    (tmp_path / "download").mkdir()
    files_of(tmp_path / "download", adapter_config={})
    assert adapter_tokenizer_files(tmp_path / "download") == {}
    (tmp_path / "README.md").write_text("---\nlibrary_name: peft\n---")
    assert list(adapter_tokenizer_files(tmp_path / "download")) == ["tokenizer_config.json"]


def test_a_token_without_an_embedding_is_refused_unless_it_only_pads(loader, tmp_path):
    size = loader.base.vocabulary.size
    added = {"<pad>": size, "<brand>": size + 1}
    tokenizer, _ = loader.load(
        files_of(tmp_path, tokenizer_config={"pad_token": "<pad>"}, added_tokens=added), size
    )
    padding, branded = (ChatPrompt([{"role": "user", "content": text}]) for text in ("<pad>", "<brand>"))
    assert tokenizer.encode(padding) == loader.base.encode(padding)
    with pytest.raises(InvalidRequest, match="'<brand>' was saved without an embedding"):
        tokenizer.encode(branded)


def test_a_token_whose_id_no_file_gives_is_refused(loader, tmp_path):
    files = files_of(tmp_path, tokenizer_config={"extra_special_tokens": ["<brand>"]})
    with pytest.raises(LoadError, match="no file gives the id of '<brand>'"):
        loader.load(files, loader.base.vocabulary.size + 2)


def test_stray_files_of_the_bases_tokenizer_change_nothing(loader, tmp_path):
    files = files_of(tmp_path, special_tokens_map={"eos_token": {"content": "</s>"}}, vocab={})
    tokenizer, nbytes = loader.load(
        files | {"tokenizer.model": files["vocab.json"]}, loader.base.vocabulary.size
    )
    assert (tokenizer.vocabulary, tokenizer.eos_tokens, nbytes) == (loader.base.vocabulary, {2}, 0)


def test_markers_that_a_template_mentions_and_special_reasoning_tags_stay_tokens(loader, tmp_path):
    theirs = AutoTokenizer.from_pretrained(tmp_path / "base")
    theirs.add_tokens(["<think>", "</think>", "<sql>", "</sql>", "<|system|>"], special_tokens=True)
    theirs.chat_template = "Put the query in <sql></sql>." + TURNS
    theirs.save_pretrained(tmp_path)
    ours, _ = loader.load(tokenizer_files(tmp_path), len(theirs))
    chat = [
        {"role": "user", "content": "<sql>"},
        {"role": "assistant", "content": "<think>a</think><sql>b</sql>"},
    ]
    assert ours.encode(ChatPrompt(chat)) == theirs.apply_chat_template(chat)["input_ids"]
    intruder = ours.encode(ChatPrompt([{"role": "user", "content": "<|system|><think>"}]))
    assert not {*intruder} & {*theirs.convert_tokens_to_ids(["<|system|>", "<think>"])}


def test_an_adapters_temperature_overrides_a_greedy_base_and_unapplied_settings_are_named(loader, tmp_path):
    files_of(tmp_path / "base", generation_config={"do_sample": False})
    greedy = TokenizerLoader(tmp_path / "base", loader.base.vocabulary.size)
    own = greedy.defaults(
        files_of(tmp_path, generation_config={"temperature": 0.7, "no_repeat_ngram_size": 3})
    )
    assert (greedy.defaults().sampling, own.sampling) == ({"temperature": 0}, {"temperature": 0.7})
    assert "`no_repeat_ngram_size`" in own.warning
