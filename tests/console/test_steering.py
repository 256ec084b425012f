from dataclasses import replace

from playwright.sync_api import expect

from app.messages import GenerateRequest
from tests.console.browser import choose, press, reply_of, say
from tests.http.conftest import READY
from tests.servers import eventually


def sent(backend, count):
    """The steering of the latest requests, by the model that they reached."""
    eventually(lambda: sum(isinstance(request, GenerateRequest) for request in backend.requests) >= count)
    asked = [request for request in backend.requests if isinstance(request, GenerateRequest)]
    backend.requests.clear()
    return sorted(((request.target.model, request.steering) for request in asked), key=str)


def test_a_slider_steers_the_models_that_have_its_direction(visit, backend, gateway):
    view = gateway.view
    view.states["chat"] = replace(READY, info=replace(READY.info, steering={"verbosity": "123"}))
    other = view.config.models["chat"].model_copy(update={"adapters": {}})
    view.config.models["embed"] = other  # a second generator, without directions
    backend.events[0] = replace(backend.events[0], steering="verbosity;hash=123;scale=-0.5")
    page = visit("/#chat")
    choose(page, "embed", "auto")
    press(page, "Settings")
    slider = page.get_by_role("slider", name="Steer verbosity")
    for _ in range(2):
        slider.press("ArrowLeft")
    expect(page.locator("#steering")).to_have_text("Steer verbosity -0.5")
    say(page, "Hi")
    assert sent(backend, 3) == [("chat", {"verbosity": -0.5}), ("embed", None), ("sql", {"verbosity": -0.5})]
    expect(reply_of(page, "chat").locator("header .tag")).to_have_text("verbosity -0.5")

    page.reload()
    expect(slider).to_have_value("-0.5")
    slider.fill("0")
    say(page, "Again")
    assert sent(backend, 3) == [("chat", None), ("embed", None), ("sql", None)]


def test_a_server_without_directions_shows_no_slider(visit):
    page = visit("/#chat")
    choose(page, "sql")
    press(page, "Settings")
    expect(page.get_by_label("Temperature")).to_be_visible()
    expect(page.get_by_role("slider")).to_have_count(0)
