"""No control can be used before the data that it needs has arrived."""

from playwright.sync_api import expect

from app.errors import ModelUnavailable
from tests.console.browser import HeldRequests, enter_key, press, reply_of, say


def test_no_page_offers_a_control_that_needs_the_first_status(visit):
    status = HeldRequests("**/status")
    page = visit(prepare=status.hold)
    for name in ("Models", "Admin", "Encoders"):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", name=name)).to_be_visible()
        expect(page.locator("main :is(button, input, select, textarea):visible")).to_have_count(0)

    status.release()
    press(page, "Compare")
    expect(page.locator("#similarity li")).to_have_count(3)


def test_an_early_message_waits_for_the_models_and_so_does_a_retry(visit, backend):
    backend.failures["chat"] = ModelUnavailable("It did not load.")
    status = HeldRequests("**/status")
    page = visit("/#chat", prepare=status.hold)
    say(page, "Hi")
    expect(page.locator("#picker")).to_have_text("Loading the models…")
    status.release()
    expect(reply_of(page, "chat")).to_contain_text("It did not load.")

    backend.failures.clear()
    status.hold(page)
    page.reload()
    expect(reply_of(page, "chat")).to_contain_text("It did not load.")
    expect(page.get_by_role("button", name="Retry")).to_be_hidden()
    status.release()
    press(page, "Retry")
    expect(reply_of(page, "chat")).to_contain_text("Hello")


def test_the_late_refusal_of_a_wrong_key_does_not_discard_the_right_one(visit):
    status, page = HeldRequests("**/status"), visit(api_key="secret")
    page.get_by_role("dialog").wait_for()
    status.hold(page)
    enter_key(page, "guess")
    enter_key(page, "secret")
    status.release()

    expect(page.locator("#connection")).to_have_text("live")
