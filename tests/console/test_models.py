"""Changing models on the Models page, over the real routes and catalog, and scripted loads."""

import json

import pytest
from playwright.sync_api import expect

from app.config import parse_config
from tests.console.browser import card_of, confirm, press
from tests.console.test_admin import PHONE, call, fits
from tests.console.test_pages import HOSTILE
from tests.registry.live_models import LiveRegistry


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "model").mkdir()
    return str(folder)


@pytest.fixture
def gateway(source, tmp_path):
    models = {
        "chat": {"kind": "generator", "source": source},
        "embed": {"kind": "embedder", "source": source},
    }
    return LiveRegistry(parse_config({"models": models}), tmp_path / "state").gateway


def unlock(page, key):
    page.get_by_role("dialog").get_by_label("ROUNDHOUSE_ADMIN_KEY").fill(key)
    press(page.get_by_role("dialog"), "Unlock")


def write(page, config):
    page.get_by_label("The whole config").fill(config if isinstance(config, str) else json.dumps(config))


def test_only_the_admin_can_add_remove_and_restore_a_model(visit, source):
    page = visit(admin_key="admin")
    dialog = page.get_by_role("dialog")
    expect(card_of(page, "embed")).to_contain_text("from the config file")
    expect(card_of(page, "embed").get_by_role("button")).to_have_count(0)
    press(page, "Manage")
    unlock(page, "guess")
    expect(dialog).to_contain_text("That is not the admin key.")
    unlock(page, "admin")

    press(page, "Add a model")
    dialog.get_by_label("Name", exact=True).fill("chat")
    dialog.get_by_role("combobox", name="Kind").select_option("reranker")
    dialog.get_by_label("Source", exact=True).fill(source)
    press(dialog, "Preview")
    expect(dialog).to_contain_text("'chat' exists already")
    dialog.get_by_label("Name", exact=True).fill("team/rank")
    press(dialog, "Preview")
    confirm(page, "Add")
    expect(card_of(page, "team/rank")).to_contain_text("set live")
    added = call(page, "GET", "config")["models"]["team/rank"]["config"]
    assert added == {"kind": "reranker", "source": source, "deployment": {}}

    press(page, "Remove embed")
    confirm(page, "Remove")
    expect(card_of(page, "embed")).to_have_count(0)
    press(page, "Restore embed")
    press(dialog, "Preview")
    confirm(page, "Restore")
    expect(card_of(page, "embed")).to_contain_text("from the config file")
    expect(page.get_by_role("button", name="Restore embed")).to_be_hidden()


def test_an_edit_is_previewed_and_its_failure_is_shown_as_text(visit, gateway, source):
    page, registry = visit(admin_key="admin", viewport=PHONE), gateway.registry
    dialog, config = page.get_by_role("dialog"), {"kind": "generator", "source": source}
    press(page, "Manage")
    unlock(page, "admin")
    press(page, "Edit chat")
    write(page, "{")
    press(dialog, "Preview")
    expect(dialog).to_contain_text("The config is not valid JSON.")
    write(page, config | {"revision": HOSTILE})
    press(dialog, "Preview")
    expect(dialog.get_by_role("row").last).to_contain_text(json.dumps(HOSTILE))
    assert dialog.evaluate("element => element.scrollWidth <= element.clientWidth")

    write(page, config | {"dtype": "float16"})  # an edit needs a new preview
    expect(dialog.get_by_role("button", name="Apply")).to_have_count(0)
    press(dialog, "Preview")
    registry.may_load.clear()
    registry.load_errors["chat"] = HOSTILE
    press(dialog, "Apply")
    expect(card_of(page, "chat")).to_contain_text("A new version is loading. The old one serves")
    press(dialog, "Close")
    registry.may_load.set()
    expect(page.locator("#model-failure")).to_have_text(f"chat: {HOSTILE}")
    assert fits(page)

    registry.load_errors.clear()
    press(page, "Edit chat")
    write(page, config | {"dtype": "float16"})
    press(dialog, "Preview")
    expect(dialog).to_contain_text("A new version will be loaded.")
    call(page, "PUT", "models/chat", json=config | {"queue": False})
    press(dialog, "Apply")
    expect(dialog).to_contain_text("'chat' has changed since it was listed")
    assert "dtype" not in call(page, "GET", "config")["models"]["chat"]["config"]
