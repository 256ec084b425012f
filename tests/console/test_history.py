"""What the Chat page shows is what its models are told, whatever the user does in between."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from app.errors import ModelUnavailable
from tests.console.browser import choose, press, reply_of, say
from tests.console.conftest import halting, last_history
from tests.http.scripts import CALLING
from tests.servers import eventually


def exchange(page, text, model="chat"):
    say(page, text)
    expect(page.locator(".prompt").last).to_have_text(text)
    expect(reply_of(page, model)).to_have_attribute("aria-busy", "false")


def test_a_double_click_sends_once_and_an_early_stop_takes_the_message_back(visit, backend):
    go_on, page = halting(backend, after=0), visit("/#chat")
    message = page.get_by_label("Message")
    page.locator("#picker button").first.wait_for()
    message.fill("One")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    eventually(lambda: backend.open_streams == 1)
    expect(reply_of(page, "chat")).to_contain_text("Waiting for the first token")

    page.get_by_role("button", name="Stop").dblclick(delay=30)
    expect(message).to_have_value("One")
    expect(page.locator(".prompt")).to_have_count(0)
    go_on.set()
    exchange(page, "Two")
    assert (len(backend.requests), last_history(backend, "chat")) == (2, ["Two"])


def test_a_failed_send_can_be_retried_and_a_late_model_says_what_it_missed(visit, backend):
    backend.failures["chat"] = ModelUnavailable("It did not load.")
    page = visit("/#chat")
    say(page, "One")
    expect(reply_of(page, "chat")).to_contain_text("This is not part of the history of chat.")
    backend.failures.clear()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".reply .answer")).to_have_text(["Hello"])

    choose(page, "sql")
    exchange(page, "Two", "sql")
    expect(reply_of(page, "sql")).to_contain_text("It was not given 1 earlier message of this chat.")
    expect(reply_of(page, "chat")).to_contain_text("Hello")
    expect(reply_of(page, "chat").locator(".hint")).to_have_count(0)
    assert last_history(backend, "chat") == ["One", "Hello", "Two"]
    assert last_history(backend, "sql") == ["Two"]


def test_an_unsure_route_and_a_changed_route_are_explained(visit, backend):
    page = visit("/#chat")
    choose(page, "chat", "auto")
    exchange(page, "One", "auto")
    backend.probs = [0.55, 0.45]
    exchange(page, "Two", "auto")

    reply = reply_of(page, "auto")
    expect(reply.locator("header")).to_have_text("auto→ chat数据 55%, below the 60% threshold")
    expect(reply).to_contain_text("The route changed from sql to chat")
    assert last_history(backend, "chat") == ["One", "Hello", "Two"]
    page.get_by_role("button", name="Ask without them").click()
    expect(reply).to_contain_text("It was not given 1 earlier message")
    exchange(page, "Three", "auto")
    assert last_history(backend, "chat") == ["Two", "Hello", "Three"]


def test_new_steering_weights_or_instructions_come_with_an_offer_to_ask_afresh(visit, backend):
    page = visit("/#chat")
    hint = reply_of(page, "chat").locator(".hint")
    exchange(page, "One")
    for changes, cause in (
        ({"fingerprint": "new"}, "weights"),
        ({"steering": "v;hash=1;scale=1"}, "steering"),
    ):
        backend.events[0] = replace(backend.events[0], **changes)
        exchange(page, cause)
        expect(hint).to_contain_text(f"The {cause} ha")
    exchange(page, "Same")
    expect(hint).to_have_count(0)
    press(page, "Settings")
    page.get_by_label("System prompt").fill("Be brief.")
    exchange(page, "Last")
    expect(hint).to_contain_text("The system prompt has changed")

    press(page, "Ask without them")
    eventually(lambda: last_history(backend, "chat") == ["Be brief.", "Last"])


@pytest.mark.parametrize("trip", ["reload", pytest.param("docs", marks=pytest.mark.slow)])
def test_the_conversation_draft_and_settings_outlast_the_page(visit, backend, trip):
    page = visit("/#chat")
    choose(page, "chat", "sql")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    exchange(page, "One", "sql")
    halting(backend)
    say(page, "Two")
    expect(page.locator(".answer")).to_have_text(["Hello", "Hel"])
    page.get_by_label("Message").fill("Three")

    if trip == "reload":
        page.reload()
    else:
        page.get_by_role("link", name="API").click()
        page.locator(".opblock").first.wait_for()
        page.get_by_role("link", name="Roundhouse console").click()
        page.get_by_role("link", name="Chat").click()

    expect(page.locator(".answer")).to_have_text(["Hello", "Hel"])
    expect(reply_of(page, "sql").locator("footer")).to_contain_text("stopped")
    expect(page.get_by_label("System prompt")).to_be_visible()
    expect(page.locator("#picker [aria-pressed=true]")).to_have_text(["sql"])
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer")).to_have_text(["Hello", "Hel", "Hel"])
    assert last_history(backend, "sql") == ["Be brief.", "One", "Hello", "Two", "Hel", "Three"]


@pytest.mark.slow
def test_calls_can_be_answered_after_a_reload_and_stay_in_the_history(visit, backend):
    plain, backend.events = backend.events, CALLING
    page = visit("/#chat")
    exchange(page, "Weather?")
    page.reload()
    backend.events = plain
    expect(page.get_by_label("Result of Weather")).to_have_count(2)
    for field in page.get_by_label("Result of Weather").all():
        field.fill("Rain")
    page.keyboard.press("Enter")
    expect(reply_of(page, "chat")).to_contain_text("Hello")
    exchange(page, "Thanks")

    assert last_history(backend, "chat") == ["Weather?", "Let me look.", "Rain", "Rain", "Hello", "Thanks"]


@pytest.mark.slow
def test_a_chat_that_the_browser_cannot_keep_says_so(visit):
    page = visit("/#chat")
    page.evaluate("sessionStorage.setItem('ballast', 'x'.repeat(5 * 2 ** 20 - 2000))")
    exchange(page, "long " * 500 + "message")

    expect(page.get_by_text("A reload will lose it.")).to_be_visible()
