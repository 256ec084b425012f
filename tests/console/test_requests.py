"""The Requests page: recent requests, and captured chats."""

import json

from playwright.sync_api import expect

from tests.console.browser import confirm, press
from tests.console.test_admin import PHONE, call, fits, gateway  # noqa: F401
from tests.console.test_pages import HOSTILE


def ask(page, text, model="sql"):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "store": True}
    return call(page, "POST", "chat/completions", json=body)


def test_recent_requests_show_their_route_and_can_be_searched(visit):
    page = visit("/#requests", viewport=PHONE)
    expect(page.locator("#recent-list")).to_have_text("There has been no request yet.")
    ask(page, "Hi", "auto"), ask(page, "Hi", "chat")
    routes = page.locator("#recent-list [data-heading=Route]")
    expect(routes).to_contain_text(["chat", "auto → sql"])
    assert fits(page)
    page.get_by_placeholder("A request id or a model").fill("auto")
    expect(routes).to_have_count(1)


def test_captured_chats_stay_text_and_are_rated_corrected_exported_and_deleted(visit):
    page = visit("/#requests/captured", viewport=PHONE)
    ask(page, "Count the orders"), ask(page, HOSTILE)
    chats = page.locator("#captured-list .decision")
    press(page, "Refresh")
    expect(chats).to_contain_text([f"{HOSTILE}Hello", "Count the ordersHello"])
    press(chats.first, "Bad")
    expect(chats.first.locator("[aria-pressed=true]")).to_have_text("Bad")
    press(chats.last, "Correct…")
    page.get_by_role("dialog").get_by_role("textbox").fill("<b>Seven</b>")
    confirm(page, "Save")
    expect(chats.last.locator("ins")).to_have_text("<b>Seven</b>")
    assert fits(page)

    page.get_by_placeholder("Any model").fill("sql")
    with page.expect_download() as download:
        press(page, "Export examples")
    [row] = map(json.loads, download.value.path().read_text().splitlines())
    assert [message["content"] for message in row["messages"]] == ["Count the orders", "<b>Seven</b>"]
    press(chats.first, "Delete…")
    confirm(page, "Delete")
    expect(chats).to_have_count(1)
