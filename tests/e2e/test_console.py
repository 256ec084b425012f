"""The console over real models. tests/console has the rest, over scripted ones."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.browser import card_of, choose, chromium, enter_key, reply_of, say, statistic, watched_page
from tests.servers import eventually


@pytest.fixture(scope="module")
def page(server):
    with chromium() as browser, watched_page(browser, server.url) as page:
        enter_key(page, "secret")
        yield page


def test_a_base_and_its_adapter_say_what_the_api_says(server, page):
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    page.route("**/console/markdown", lambda route: route.fulfill(body=""))  # random text may look like it
    choose(page, "a")
    say(page, "Hi")

    for model in ("tiny", "a"):
        expect(reply_of(page, model)).to_have_attribute("aria-busy", "false")
        expect(reply_of(page, model).locator("footer")).to_contain_text(re.compile(r"\d\stokens?(\s·|$)"))
        expected = server.openai.chat.completions.create(
            model=model, messages=[{"role": "user", "content": "Hi"}], temperature=0, max_tokens=8
        )
        assert reply_of(page, model).locator(".answer").text_content() == (
            expected.choices[0].message.content.strip()
        )


def test_an_adapters_work_shows_as_load_and_throughput(server, page):
    page.get_by_role("link", name="Models").click()
    card = card_of(page, "tiny")
    request = {"model": "a", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}

    with server.http.stream("POST", "/v1/completions", json=request):
        expect(statistic(card, "Running")).to_have_text("1")
        expect(statistic(card, "Tokens/s")).to_have_text(re.compile("[1-9]"))
    eventually(lambda: server.status("tiny")["running"] == 0)


def test_the_nearest_document_comes_first(page):
    page.get_by_role("link", name="Encoders").click()
    page.get_by_role("button", name="Compare").click()

    expect(page.locator("#similarity li").first).to_contain_text("Forgot password")
    expect(page.get_by_text("This server has no router.")).to_be_visible()
