import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from app.errors import ModelUnavailable
from app.messages import Delta, Started, ToolCallDelta
from app.registry.catalog import AdapterEntry
from tests.console.browser import card_of, choose, enter_key, press, reply_of, say, statistic
from tests.http.conftest import READY
from tests.servers import eventually

HOSTILE = '<img src="x" onerror="alert(1)"><script>alert(2)</script>' + "W" * 200


def add_to_catalog(gateway, adapters=None, **rest):
    catalog = gateway.view.catalog
    gateway.view.catalog = replace(catalog, adapters=catalog.adapters | (adapters or {}), **rest)


def test_models_show_their_state_and_throughput(visit, gateway):
    gateway.view.states["embed"] = replace(READY, phase="failed", info=None, error="No such folder.")
    add_to_catalog(gateway, aliases={"prod": {"chat": 3, "sql": 1}}, warnings=("A folder is unreadable.",))
    page = visit()

    expect(card_of(page, "embed")).to_contain_text(re.compile("failed.*No such folder."))
    expect(card_of(page, "auto")).to_contain_text("数据 → sql · otherwise → chat")
    expect(statistic(card_of(page, "chat"), "Replicas")).to_have_text("1")
    expect(page.locator("#alias-rows")).to_have_text("prodchat 75% · sql 25%")
    expect(page.locator("#adapter-rows")).to_contain_text("availableLoads on first use.")
    expect(page.locator("#warnings")).to_have_text("A folder is unreadable.")

    rate = statistic(card_of(page, "chat"), "Tokens/s")
    expect(rate).to_have_text("0")

    def busy():  # at every poll, as a rate is shown for one period only
        gateway.meter.add("generated_tokens", 100, model="sql@2")
        gateway.meter.add("requests", 10, model="sql", outcome="ok")
        return dict(gateway.meter.samples)

    gateway.registry.metrics.side_effect = busy
    expect(rate).to_have_text(re.compile(r"^[1-9]\d?(\.\d+)?$"))  # over a period or more
    expect(page.locator("#adapter-rows .number")).to_have_text([re.compile("[1-9]")] * 2)


def test_a_thousand_adapters_are_paged_and_found(visit, gateway):
    adapters = {
        f"tenant{n}": AdapterEntry("chat", f"/lora/{n}", "adapter_dir", digest=str(n)) for n in range(998)
    }
    add_to_catalog(
        gateway, adapters | {"torn": AdapterEntry("chat", "/lora/torn", "route", error="No weights.")}
    )
    page = visit()
    rows = page.locator("#adapter-rows tr")

    expect(page.locator("#adapter-count")).to_have_text("25 of 1,000")
    expect(rows.first).to_contain_text("failedNo weights.")
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(125)
    page.get_by_label("Filter adapters").fill("tenant997")
    expect(rows).to_have_count(1)

    page.get_by_role("link", name="Chat").click()
    page.get_by_label("Find a model").fill("tenant997")
    expect(page.locator("#picker button")).to_have_text(["chat", "tenant997"])


@pytest.mark.slow
def test_a_hidden_tab_does_not_poll_and_a_lost_server_is_shown_until_it_is_back(visit):
    page = visit()
    expect(page.locator("#connection")).to_have_text("live")
    set_hidden = """hidden => {
        const get = () => (window.isPaused = hidden);
        Object.defineProperty(document, "hidden", {get, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""

    page.evaluate(set_hidden, True)
    eventually(lambda: page.evaluate("window.isPaused"))  # no poll is under way
    page.site.stop()
    page.wait_for_timeout(3000)  # more than a period: a poll would have failed
    expect(page.locator("#connection")).to_have_text("live")

    page.evaluate(set_hidden, False)
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    page.site.start()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_models_are_shown_while_the_registry_cannot_give_metrics(visit, gateway):
    gateway.registry.metrics.side_effect = ModelUnavailable("The registry is restarting.")
    page = visit()

    expect(statistic(card_of(page, "chat"), "Running")).to_have_text("0")
    expect(page.locator("#connection")).to_have_text("live")


def test_documents_are_ranked_and_a_text_is_classified(visit, backend):
    page = visit("/#encoders")
    similarity, classification = page.locator("#similarity"), page.locator("#classification")

    page.get_by_label("Documents").fill("a\n\nccc\nbb")
    page.get_by_role("button", name="Compare").click()
    expect(similarity.locator("li")).to_have_text(["a1.000", "ccc1.000", "bb1.000"])
    similarity.get_by_label("Model").select_option("rank")
    page.get_by_role("button", name="Compare").click()
    expect(similarity.locator("li")).to_have_text(["ccc3.000", "bb2.000", "a1.000"])

    page.get_by_role("button", name="Classify").click()
    expect(classification.locator("li")).to_have_text(["数据90%", "other10%"])
    expect(classification).to_contain_text("数据 · confident · goes to sql")
    backend.failures["judge"] = ModelUnavailable("It did not load.")
    classification.get_by_label("Classifier").select_option("judge")
    page.get_by_role("button", name="Classify").click()
    expect(classification.locator(".result")).to_have_text("It did not load.")


def test_scores_go_when_their_input_is_edited_and_blank_input_is_explained(visit, backend):
    page = visit("/#encoders")
    result, compare = page.locator("#similarity .result"), page.get_by_role("button", name="Compare")
    compare.click()
    expect(result.locator("li")).to_have_count(3)
    page.get_by_label("Query").fill("Another")
    expect(result).to_have_text("The input has changed. Press Compare again.")

    backend.requests.clear()
    page.get_by_label("Documents").fill(" \n ")
    compare.click()
    expect(result).to_have_text("Write at least one document, each on a line of its own.")
    assert not backend.requests


def test_a_long_text_is_cut_as_a_chat_would_be_and_the_input_outlasts_a_reload(visit, backend):
    classify = backend.classify
    backend.classify = lambda request: replace(classify(request), truncated=int(request.truncate))
    page = visit("/#encoders")
    form = page.locator("#classification")
    form.get_by_label("Classifier").select_option("judge")
    form.get_by_label("Text").fill("Long")
    page.reload()
    press(page, "Classify")

    expect(form).to_contain_text("the middle of the text was cut to fit")
    assert (backend.requests[0].target.model, backend.requests[0].texts) == ("judge", ["Long"])


def test_large_text_on_a_phone_breaks_no_word_of_a_control_or_a_heading(visit):
    page = visit(viewport={"width": 375, "height": 667})
    expect(page.locator("#connection")).to_have_text("live")
    page.evaluate("document.documentElement.style.fontSize = '200%'")
    broken_words = """elements => elements.flatMap(({firstChild: text}) =>
        [...(text?.data ?? "").matchAll(/\\w+/g)].filter(({0: word, index}) => {
            const range = new Range();
            range.setStart(text, index);
            range.setEnd(text, index + word.length);
            return range.getClientRects().length > 1;
        }).map(String)
    )"""

    for name in ("Models", "Encoders", "Requests", "Usage", "Chat"):
        page.get_by_role("link", name=name).click()
        expect(page.locator(f"#{name.lower()}")).to_be_visible()
        assert page.locator("button, a, label, h2, dt, th").evaluate_all(broken_words) == []
        for part in page.locator("html, main").all():
            assert part.evaluate("element => element.scrollWidth <= element.clientWidth"), name
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_a_stopping_server_says_so_everywhere(visit, gateway):
    gateway.view.draining = True
    page = visit()

    expect(page.locator("#connection")).to_have_text("stopping")
    expect(page.get_by_role("alert")).to_contain_text("It finishes open requests")
    expect(page.locator(".model .state")).to_have_text(["stopping"] * len(gateway.config.models))


def test_a_long_name_does_not_break_the_word_beside_it(visit, gateway):
    name = "acme/" + "a-very-long-name-" * 6 + "v2"
    gateway.config.models[name], gateway.view.states[name] = gateway.config.models["chat"], READY
    gateway.queues[name] = gateway.queues["chat"]
    page = visit(viewport={"width": 375, "height": 667})

    short, long = (card_of(page, each).get_by_text("generator").bounding_box() for each in ("chat", name))
    assert (long["width"], long["height"]) == (short["width"], short["height"])


def test_hostile_text_stays_text_and_fits_a_phone(visit, gateway, backend):
    info = replace(READY.info, warnings=(HOSTILE,))
    gateway.view.states["chat"] = replace(READY, info=info, error=HOSTILE)
    add_to_catalog(
        gateway, {"x" * 128: AdapterEntry("chat", HOSTILE, "route", error=HOSTILE)}, warnings=(HOSTILE,)
    )
    calls = (ToolCallDelta(0, HOSTILE, HOSTILE),)
    backend.events = [Started("abc", 5, 2), Delta(HOSTILE, [1], "tool_calls", reasoning=HOSTILE, calls=calls)]
    backend.failures["sql"] = ModelUnavailable(HOSTILE)
    page = visit(viewport={"width": 375, "height": 667})

    def check(places):
        expect(page.get_by_text(HOSTILE).filter(visible=True)).to_have_count(places)
        expect(page.locator("main img, main script")).to_have_count(0)
        for part in page.locator("html, main, #transcript").all():
            assert part.evaluate("element => element.scrollWidth <= element.clientWidth"), part

    check(4)
    page.get_by_role("link", name="Encoders").click()
    page.get_by_label("Documents").fill(HOSTILE)
    page.get_by_role("button", name="Compare").click()
    page.locator("#similarity li").wait_for()
    page.get_by_label("Documents").evaluate("field => field.value = ''")  # typing would discard the scores
    check(1)
    page.get_by_role("link", name="Chat").click()
    choose(page, "sql")
    say(page, HOSTILE)
    check(6)


def test_the_key_is_asked_for_until_it_is_right_and_kept_until_it_is_forgotten(visit):
    page = visit("/#chat", api_key="sécret")
    dialog = page.get_by_role("dialog")
    expect(page.get_by_label("API key")).to_be_focused()
    expect(dialog).not_to_contain_text("wrong")
    enter_key(page, "guess")
    expect(dialog).to_contain_text("That key is wrong.")
    enter_key(page, "sécret")
    expect(dialog).to_be_hidden()

    page.reload()
    say(page, "Hi")
    expect(reply_of(page, "chat")).to_contain_text("Hello")
    page.get_by_role("button", name="Forget key").click()
    expect(dialog).to_be_visible()
    enter_key(page, "sécret")
    expect(page.get_by_text("One prompt, side by side")).to_be_visible()


@pytest.mark.parametrize("path", ["/", pytest.param("/docs", marks=pytest.mark.slow)])
def test_the_key_dialog_says_that_the_server_is_down_until_it_is_back(visit, path):
    page = visit(path, api_key="secret")
    dialog = page.get_by_role("dialog")
    dialog.wait_for()
    page.site.stop()
    enter_key(page, "secret")
    expect(dialog.get_by_role("alert")).to_contain_text("The server does not answer.")
    page.site.start()
    expect(dialog).to_be_hidden()


def test_it_works_under_a_prefix_without_its_slash(visit):
    page = visit("#chat", prefix="/team/llm")
    say(page, "Hi")

    expect(reply_of(page, "chat")).to_contain_text("Hello")
    assert page.url.endswith("/team/llm/#chat")


@pytest.mark.parametrize(("api_key", "prefix"), [(None, ""), ("secret", "/llm")])
@pytest.mark.slow
def test_the_docs_load_offline_and_can_call_the_server(visit, api_key, prefix):
    page = visit("/docs", api_key, prefix)
    if api_key:
        enter_key(page, api_key)
        expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()

    page.locator('[data-path="/status"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()

    expect(page.locator(".live-responses-table")).to_contain_text("ingress_replicas")
    expect(page.locator(".request-url")).to_contain_text(f"{page.site.url}/status")
