"""The Admin and Usage pages, over the real routes and stores, and scripted models."""

import json
import re
import shutil
import time
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from app.config import parse_config
from app.errors import ModelUnavailable
from app.registry.catalog import TeamKey
from app.registry.keys import key_digest
from app.registry.usage import Usage
from tests.console.browser import card_of, choose_upload, confirm, enter_key, press, say
from tests.console.test_pages import HOSTILE
from tests.http.conftest import ROUTER
from tests.registry.in_process import Registry, adapter_files, zipped
from tests.registry.test_store import save

PHONE = {"width": 375, "height": 667}


@pytest.fixture
def gateway(backend, tmp_path):
    chat = {"kind": "generator", "source": "org/base", "adapters": {"sql": str(save(tmp_path / "sql", 0))}}
    auto = ROUTER | {"routes": {"数据": "sql"}, "default": "chat", "min_confidence": 0.6}
    config = parse_config({"models": {"chat": chat, "auto": auto | {"decision_log": True}}})
    return Registry(config, tmp_path / "state", backend).gateway


@pytest.fixture
def admin(visit):
    """Opens a page as the admin, on a server that needs no other key."""

    def admin(path, **options):
        page = visit(path, admin_key="admin", **options)
        page.get_by_label("Admin key", exact=True).fill("admin")
        page.keyboard.press("Enter")
        return page

    return admin


def complete(page, model, prompt="Hi", key="admin"):
    body, headers = {"model": model, "prompt": prompt}, {"X-Api-Key": key}
    return httpx.post(f"{page.site.url}/v1/completions", json=body, headers=headers, trust_env=False)


def call(page, method, path, **options):
    """Act as another admin."""
    headers = {"X-Api-Key": "admin"}
    reply = httpx.request(method, f"{page.site.url}/v1/{path}", headers=headers, trust_env=False, **options)
    return reply.raise_for_status().json()


def versions_of(page, name):
    return card_of(page, name).get_by_role("rowheader")


def fits(page):
    return page.locator("main").evaluate("element => element.scrollWidth <= element.clientWidth")


def test_the_pages_need_the_admin_key_and_a_wrong_one_replaces_nothing(visit):
    page = visit("/#admin/keys", "secret", admin_key="admin")
    enter_key(page, "secret")
    field = page.get_by_label("Admin key", exact=True)
    field.fill("guess")
    press(page, "Unlock")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin key.")
    page.reload()
    field.fill("admin")
    press(page, "Unlock")

    expect(page.get_by_text("There are no team keys yet.")).to_be_visible()
    expect(page.locator("#admin-problem")).to_be_empty()


@pytest.mark.slow
def test_a_server_without_an_admin_key_says_how_to_set_one(visit):
    page = visit("/#admin")

    expect(page.locator("#admin-problem")).to_contain_text("Start it with ROUNDHOUSE_ADMIN_KEY set.")
    expect(page.locator("#unlock")).to_be_hidden()


def test_a_trainers_folder_is_uploaded_after_a_damaged_one_and_rolled_back(admin, gateway, tmp_path):
    folder = save(tmp_path / "run", 1)
    save(folder / "checkpoint-5", 2)
    (folder / "optimizer.pt").write_bytes(bytes(1000))
    (save(tmp_path / "torn", 3) / "adapter_model.safetensors").write_text("cut")
    page, original = admin("/#admin", prefix="/llm"), gateway.view.fingerprint("sql")

    press(card_of(page, "sql"), "New version")
    dialog = page.get_by_role("dialog")
    choose_upload(page, "sql", tmp_path / "torn")
    press(dialog, "Upload")
    expect(dialog.get_by_role("alert")).to_contain_text("adapter_model.safetensors is damaged")
    choose_upload(page, "sql", folder)
    expect(dialog).to_contain_text(re.compile(r"run\s· 2\sfiles.*3 not needed"))
    confirm(page, "Upload")
    expect(versions_of(page, "sql")).to_have_text(["Version 1current", "Original"])
    assert gateway.view.fingerprint("sql") != original

    press(page, "Compare: the original")
    say(page, "Hi")
    expect(page.locator(".reply h2")).to_have_text(["sql@1", "sql@0"])
    expect(page.locator(".answer")).to_have_text(["Hello", "Hello"])
    page.go_back()
    press(page, "Roll back to the original")
    confirm(page, "Roll back")
    assert gateway.view.fingerprint("sql") == original
    press(page, "Delete: version 1")
    confirm(page, "Delete")
    expect(versions_of(page, "sql")).to_have_text(["Originalcurrent"])


@pytest.mark.slow
def test_a_new_adapter_is_stored_from_archives_promoted_pruned_and_removed(admin, gateway, tmp_path):
    page = admin("/#admin", viewport=PHONE)
    for number in (1, 2, 3):
        shutil.make_archive(tmp_path / f"v{number}", "zip", save(tmp_path / f"v{number}", number))
        press(page, "Upload")
        choose_upload(page, "acme/support:1", tmp_path / f"v{number}.zip")
        page.get_by_label("Make it the current version").uncheck()
        confirm(page, "Upload")
    press(page, "Make current: version 1")
    confirm(page, "Make current")
    press(page, "Prune")
    page.get_by_label("Newest versions to keep").fill("1")
    confirm(page, "Prune")

    expect(versions_of(page, "acme/support:1")).to_have_text(["Version 3", "Version 1current"])
    assert fits(page)
    press(page, "Remove")
    confirm(page, "Remove")
    assert list(gateway.view.catalog.adapters) == ["sql"]


def test_a_rollback_takes_a_won_canary_out_of_service_and_is_made_only_once(admin, gateway):
    page = admin("/#admin")
    for value, promote in ((1, True), (2, False)):
        call(page, "PUT", "adapters/sql", content=zipped(adapter_files(value)), params={"promote": promote})
    dialog = page.get_by_role("dialog")
    press(page, "Canary: version 2")
    expect(dialog).to_contain_text(re.compile("ask for the alias by its name.*A key that is limited"))
    confirm(page, "Save")
    press(page, "Send all here: sql@2")
    confirm(page, "Send all")
    page.get_by_role("link", name="Versions").click()
    press(page, "Make current: version 2")
    confirm(page, "Make current")
    row = card_of(page, "sql").get_by_role("row").filter(has_text=gateway.view.fingerprint("sql@2"))
    expect(row).to_contain_text("Version 2currentIn the alias sql-canary")

    press(page, "Roll back to version 1")
    dialog.get_by_role("checkbox").uncheck()
    expect(dialog).to_contain_text("Requests through the alias sql-canary will still get version 2.")
    dialog.get_by_role("checkbox").check()
    page.route("**/rollback?*", lambda route: (route.fetch(), route.abort()), times=1)  # its reply is lost
    press(dialog, "Roll back")
    expect(dialog.get_by_role("alert")).to_have_text("The server does not answer.")
    press(dialog, "Roll back")
    expect(dialog.get_by_role("alert")).to_contain_text("'sql' has changed since it was listed")
    assert gateway.view.catalog.histories["sql"].current == 1
    assert complete(page, "sql-canary").json()["model"] == "sql@1"


def test_an_alias_shows_each_sides_traffic_and_errors_until_one_side_wins(admin, gateway, backend):
    page = admin("/#admin/aliases")
    press(page, "New alias")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Name").fill("prod")
    dialog.get_by_label("Model").first.fill("chat")
    dialog.get_by_label("Model").last.fill("sqll")
    dialog.get_by_label("Weight").last.fill("90")
    expect(dialog.locator("output")).to_have_text(["50%", "50%"])
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_have_text("The target 'sqll' is no model or adapter.")
    dialog.get_by_label("Model").last.fill("sql")
    confirm(page, "Save")

    backend.failures["sql"] = ModelUnavailable("It did not load.")
    statuses = []
    while len(set(statuses)) < 2:
        statuses.append(complete(page, "prod").status_code)
    good, bad, card = statuses.count(200), statuses.count(503), card_of(page, "prod")
    expect(card.locator('[data-heading="Requests"]')).to_contain_text([f"{good} (", f"{bad} ("])
    expect(card.locator('[data-heading="Errors"]')).to_have_text(["0", f"{bad} (100%)"])
    expect(card.locator('[data-heading="Mean latency"]').first).to_have_text(re.compile(r"\d\sm?s"))

    press(card, "Send all here: chat")
    confirm(page, "Send all")
    assert list(gateway.view.catalog.aliases["prod"]) == ["chat"]


def test_a_key_is_shown_once_has_its_limits_and_is_revoked(admin):
    page = admin("/#admin/keys")
    press(page, "New key")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Name").fill("search")
    dialog.get_by_label("Models").fill(",")
    press(dialog, "Create")
    expect(dialog.get_by_role("alert")).to_contain_text("Name the key's models")
    dialog.get_by_label("Models").fill("sql, auto")
    dialog.get_by_label("Requests per minute").fill("6000")
    confirm(page, "Create")
    secret = page.get_by_label("Secret").input_value()
    confirm(page, "Done")

    expect(page.locator("#key-list tbody")).to_contain_text(f"search…{secret[-4:]}sql, auto6,000no limit")
    assert [complete(page, model, key=secret).status_code for model in ("sql", "chat")] == [200, 403]
    press(page, "Revoke search")
    confirm(page, "Revoke")
    assert complete(page, "sql", key=secret).status_code == 401
    press(page, "Delete search")
    call(page, "POST", "keys", json={"name": "search"})
    press(dialog, "Delete")
    expect(dialog.get_by_role("alert")).to_contain_text("'search' has changed since it was listed")
    confirm(page, "Cancel")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#usage tbody").first).to_contain_text("search")


@pytest.mark.slow
def test_a_teams_key_is_offered_only_what_it_may_use_until_it_is_revoked(visit, gateway):
    catalog = gateway.view.catalog
    key = TeamKey("search", key_digest(b"secret"), "cret", 0, models=("sql", "prod"))
    gateway.view.catalog = replace(catalog, keys={key.digest: key}, aliases={"prod": {"chat": 1}})
    page = visit("/#chat")
    enter_key(page, "secret")

    expect(page.locator("#picker button")).to_have_text(["prod", "sql"])
    gateway.view.catalog = replace(gateway.view.catalog, keys={key.digest: replace(key, revoked=1)})
    expect(page.get_by_role("dialog")).to_contain_text("The key 'search' has been revoked.")


def test_usage_is_plotted_by_key_or_model_for_the_chosen_period(visit, gateway):
    def day(ago):
        return time.strftime("%Y-%m-%d", time.gmtime(time.time() - ago * 86_400))

    totals = {(day(1), f"team{n}", "chat"): Usage(1, 100 * n, 0, 0) for n in range(1, 8)}
    totals[day(20), "team1", "sql"] = Usage(3, 1000, 40, 200)
    gateway.registry.stores.usage.save({(*key, "ingress"): usage for key, usage in totals.items()})
    page = visit("/#usage", "secret", admin_key="admin", viewport=PHONE)
    enter_key(page, "admin")
    title, names = page.locator("#usage h2"), page.locator("#usage tbody").first.get_by_role("rowheader")

    expect(title).to_have_text("4,000 tokens in 30 days")
    expect(names).to_have_text([f"team{n}" for n in (1, 7, 6, 5, 4, 3, 2)])
    expect(page.locator(".chart title").last).to_contain_text("others: 500")
    assert fits(page)
    page.locator("#usage").get_by_label("Show").select_option("Requests")
    page.locator("#usage select[name=group]").select_option("Model")
    expect(names).to_have_text(["chat", "sql"])
    page.get_by_label("Period").select_option("7 days")
    expect(title).to_have_text("7 requests in 7 days")


def test_decisions_stay_text_and_are_labelled_and_exported(admin, backend):
    page = admin("/#admin/decisions", viewport=PHONE)
    expect(page.locator("#decision-list")).to_have_text("auto has no unlabelled decisions in its log.")
    complete(page, "auto", "Count the orders")
    backend.probs = [0.55, 0.45]
    complete(page, "auto", HOSTILE)
    press(page, "Refresh")
    unsure, sure = page.locator(".decision").first, page.locator(".decision").last
    expect(unsure).to_contain_text(f"{HOSTILE}数据 55%, fell backwent to chat")

    for label, pressed in (("other", ["other"]), ("other", []), ("Out of scope", ["Out of scope"])):
        press(unsure, label)
        expect(unsure.locator("[aria-pressed=true]")).to_have_text(pressed)
    sent, dialog = [], page.get_by_role("dialog")
    page.on("request", lambda request: request.url.endswith("/feedback") and sent.append(request))
    sure.get_by_role("button", name="other", exact=True).dblclick(delay=100)
    expect(sure.locator("[aria-pressed=true]")).to_have_text("other")
    for typed, pressed in (("out of Scope", "Out of scope"), ("<b>reports</b>", "<b>reports</b>")):
        press(sure, "Another label…")
        dialog.get_by_role("combobox").fill("  ")
        press(dialog, "Save")
        expect(dialog.get_by_role("alert")).to_have_text("Write a label.")
        dialog.get_by_role("combobox").fill(typed)
        confirm(page, "Save")
        expect(sure.locator("[aria-pressed=true]")).to_have_text(pressed)
    assert len(sent) == 3
    assert fits(page)

    with page.expect_download() as download:
        press(page, "Export examples")
    assert list(map(json.loads, download.value.path().read_text().splitlines())) == [
        {"text": "Count the orders", "label": "<b>reports</b>"},
        {"text": HOSTILE, "label": ""},
    ]


@pytest.mark.slow
def test_older_decisions_come_a_page_at_a_time(admin):
    page = admin("/#admin/decisions")
    texts = [f"Text {number}" for number in range(30)]
    httpx.post(f"{page.site.url}/classify", json={"model": "auto", "input": texts}, trust_env=False)
    press(page, "Show older")

    expect(page.locator(".decision .text")).to_have_text(texts[::-1])
    expect(page.get_by_role("button", name="Show older")).to_be_hidden()
