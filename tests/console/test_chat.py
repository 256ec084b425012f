import json
import re
from dataclasses import replace

from playwright.sync_api import expect

from app.errors import ModelFault, ModelUnavailable
from app.messages import Delta
from tests.console.browser import choose, reply_of, say
from tests.console.conftest import halting, last_history
from tests.http.scripts import CALLING
from tests.servers import eventually


def test_models_stream_side_by_side_and_a_router_shows_its_decision(visit, backend):
    go_on, page = halting(backend), visit("/#chat")
    expect(page.locator("#picker button")).to_have_text(["chat", "auto", "outer", "sql"])
    choose(page, "sql", "auto")
    say(page, "Hi")

    expect(page.locator(".answer")).to_have_text(["Hel"] * 3)
    assert len({reply_of(page, model).bounding_box()["y"] for model in ("chat", "sql", "auto")}) == 1
    go_on.set()
    expect(page.locator(".answer")).to_have_text(["Hello"] * 3)
    expect(reply_of(page, "auto").locator("header")).to_have_text("auto→ sql数据 90%")
    expect(reply_of(page, "sql").locator("header")).to_have_text("sql")
    expect(reply_of(page, "sql")).to_contain_text(re.compile(r"tokens/s\s· first token .* 3\stokens"))


def test_a_failure_stays_in_its_column_and_out_of_the_history(visit, backend):
    backend.failures["sql"] = ModelUnavailable("It did not load.")
    page = visit("/#chat")
    choose(page, "sql")
    say(page, "One")
    expect(reply_of(page, "sql")).to_contain_text("It did not load.")
    expect(reply_of(page, "chat")).to_contain_text("Hello")

    backend.failures, backend.events = {}, [*backend.events[:2], ModelFault("It gave NaN.")]
    say(page, "Two")
    for model in ("chat", "sql"):
        expect(reply_of(page, model)).to_contain_text("HelIt gave NaN.")
    assert last_history(backend, "chat") == ["One", "Hello", "Two"]
    assert last_history(backend, "sql") == ["Two"]

    page.get_by_role("button", name="New chat").click()
    say(page, "Three")
    expect(page.locator(".reply .error")).to_have_count(2)
    assert last_history(backend, "chat") == ["Three"]


def test_many_streams_leave_a_connection_for_polls_and_stop_ends_them_all(visit, backend, gateway):
    aliases = {f"alias{number}": {"chat": 1} for number in range(6)}
    gateway.view.catalog = replace(gateway.view.catalog, aliases=aliases)
    go_on, page = halting(backend), visit("/#chat")
    page.get_by_label("Find a model").fill("alias")
    choose(page, *aliases)
    say(page, "Hi")

    expect(page.locator(".answer:visible")).to_have_text(["Hel"] * 4)
    expect(page.get_by_text("Waiting for a free connection")).to_have_count(3)
    page.wait_for_event("response", lambda response: response.url.endswith("/status"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer", has_text="stopped")).to_have_count(7)
    eventually(lambda: backend.open_streams == 0)

    go_on.set()
    say(page, "Again")
    expect(page.locator(".answer", has_text="Hello")).to_have_count(7)


def test_settings_reach_the_model_and_calls_can_be_answered(visit, backend):
    plain, backend.events = backend.events, CALLING
    page = visit("/#chat")
    page.get_by_role("button", name="Settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "9"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Tools").fill("[{")
    say(page, "Weather?")
    expect(page.get_by_label("Tools")).to_be_focused()
    assert not backend.requests

    page.get_by_label("Tools").fill(json.dumps([{"type": "function", "function": {"name": "Weather"}}]))
    say(page, "Weather?")
    expect(page.locator(".call")).to_have_text(['Weather({"city": "Oslo"})', 'Weather({"city": "東京"})'])
    expect(page.locator("details")).to_contain_text("Two cities.")
    [asked] = backend.requests
    assert (asked.sampling.temperature, asked.max_tokens, asked.prompt.tools[0].name) == (0, 9, "Weather")
    assert "top_p" in asked.unset

    backend.events = plain
    expect(page.get_by_label("Result of Weather")).to_have_count(2)
    for field in page.get_by_label("Result of Weather").all():
        field.fill("Rain")
    page.keyboard.press("Enter")
    expect(reply_of(page, "chat")).to_contain_text("Hello")
    system, _, called, *results = backend.requests[-1].prompt.messages
    assert system == {"role": "system", "content": "Be brief."}
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in called["tool_calls"]]


def test_a_stream_that_breaks_off_is_not_taken_for_a_whole_reply(visit, backend):
    halting(backend)
    page = visit("/#chat")
    say(page, "Hi")
    expect(page.locator(".answer")).to_have_text("Hel")
    page.site.stop()
    expect(reply_of(page, "chat")).to_contain_text("The connection was lost")


def test_the_keyboard_alone_chooses_sends_and_stops(visit, backend):
    halting(backend)
    page = visit()

    def tab_to(locator):
        locator.wait_for()
        for _ in range(12):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {locator}")

    tab_to(page.get_by_role("link", name="Chat"))
    page.keyboard.press("Enter")
    tab_to(chip := page.get_by_role("button", name="sql"))
    page.keyboard.press("Space")
    expect(chip).to_have_attribute("aria-pressed", "true")
    expect(chip).to_be_focused()
    tab_to(page.get_by_label("Message"))
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_have_text(["Hel", "Hel"])
    page.keyboard.press("Escape")

    expect(page.locator(".reply footer", has_text="stopped")).to_have_count(2)
    assert backend.requests[0].prompt.messages[0]["content"] == "a\nb"


def test_a_long_reply_keeps_its_name_and_figures_and_escape_stops_it_from_anywhere(visit, backend):
    halting(backend)
    backend.events[1:2] = [Delta("A line\n" * 100, [1, 2])] * 2
    page = visit("/#chat")
    say(page, "Hi")
    reply = reply_of(page, "chat")
    expect(reply.locator("footer")).to_contain_text(re.compile(r"first token .* 4\stokens$"))
    expect(reply.locator("footer")).to_be_in_viewport()
    expect(reply.get_by_role("heading")).to_be_in_viewport()

    page.get_by_role("link", name="Chat").focus()
    page.keyboard.press("Escape")
    expect(reply.locator("footer")).to_contain_text(re.compile(r"4\stokens\s· stopped"))
