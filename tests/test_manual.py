"""Checks the manual against the code. The examples of the README and the tutorial run in `e2e/`."""

import pkgutil
import re
from collections import Counter
from typing import Literal, get_args, get_origin

import pytest
import yaml

from app import config as types
from app.cli.config_file import read_config_file
from app.deployments.binding import DEFAULTS
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/configuration.md").read_text()

LOCAL = ["Every model", "Every kind but `remote`"]
ENCODER = [*LOCAL, "Every encoder"]
CUSTOM_MODULE = "A custom module in an `embedder` or a `router`"
HEADINGS = {
    types.Config: ["`args`"],
    types.ResponseStoreConfig: ["`response_store`"],
    types.GeneratorConfig: [*LOCAL, "`generator`"],
    types.AdapterConfig: ["An adapter"],
    types.SteeringConfig: ["A steering file"],
    types.ImagesConfig: ["`images`"],
    types.DiskCacheConfig: ["`disk_cache`"],
    types.SpeculationConfig: ["`speculation`"],
    types.StageConfig: ["A stage"],
    types.SamplingConfig: ["`sampling`"],
    types.EmbedderConfig: [*ENCODER, "`embedder` and `reranker`", "`embedder`", CUSTOM_MODULE],
    types.RerankerConfig: [*ENCODER, "`embedder` and `reranker`"],
    types.RouterConfig: [*ENCODER, "`router`", CUSTOM_MODULE],
    types.CaptureLimits: ["`decision_log`"],
    types.CaptureConfig: ["`capture`"],
    types.RouteConfig: ["A route"],
    types.RouteParams: ["`sampling`", "`params`"],
    types.RemoteConfig: ["Every model", "`remote`"],
}


def rows(heading):
    """The other cells of a section's table, by each code word in its first column."""
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", REFERENCE, re.M | re.S)[1]
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", section, re.M)]
    return {key: rest for first, *rest in table for key in re.findall("`(.+?)`", first)}


def within(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from within(argument)


def sections_from(section):
    parts = [part for field in section.model_fields.values() for part in within(field.annotation)]
    nested = [part for part in parts if isinstance(part, type) and issubclass(part, types.Section)]
    return {section}.union(*map(sections_from, nested))


def test_the_reference_has_every_type():
    assert sections_from(types.Config) == HEADINGS.keys()


@pytest.mark.parametrize("section", HEADINGS)
def test_the_reference_has_each_key_with_its_default_and_choices(section):
    documented = {key: row for heading in HEADINGS[section] for key, row in rows(heading).items()}
    assert documented.keys() == section.model_fields.keys()
    for key, field in section.model_fields.items():
        default, meaning = documented[key]
        assert (default == "required") == (field.is_required() or key == "kind"), key
        if default.startswith("`"):
            assert yaml.safe_load(default.strip("`")) == field.default, key
        elif default != "required":
            assert field.default in (None, [], {}) or isinstance(field.default, types.Section), key
        if default != "the model's":
            literals = [part for part in within(field.annotation) if get_origin(part) is Literal]
            assert all(
                f"`{choice}`" in default + meaning for each in literals for choice in get_args(each)
            ), key


def test_the_reference_has_the_defaults_of_deployments():
    documented = rows("Deployments")
    for kind, (_, *limits) in DEFAULTS.items():
        assert list(map(float, documented[kind])) == limits


def test_the_reference_has_every_variable():
    source = "".join(path.read_text() for path in ROOT.glob("app/**/*.py"))
    assert rows("Environment").keys() == set(re.findall(r"ROUNDHOUSE_[A-Z_]+", source))


def test_the_references_example_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "example.yaml").write_text(re.search("```yaml\n(.*?)```", REFERENCE, re.S)[1])
    assert read_config_file(tmp_path / "example.yaml").models["roundhouse"].owners.keys() == {"chat", "sql"}


def prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_in_the_repository_exists(page):
    paths = re.findall(r"`((?:app|benchmarks|cluster|demos|examples|tests)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_public_name_exists():
    section = (ROOT / "docs/python-api.md").read_text().partition("## Public names")[2]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    names = re.findall("`(.+?)`", " ".join(first_cells))
    assert {"roundhouse.LocalClient", "app.main:build"} <= set(names)
    assert all(map(pkgutil.resolve_name, names))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_no_two_public_classes_share_a_name():
    source = "".join(path.read_text() for path in ROOT.glob("app/**/*.py"))
    counts = Counter(re.findall(r"^class ([A-Z]\w*)", source, re.M))
    assert [name for name, count in counts.items() if count > 1] == []
