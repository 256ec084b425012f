from playwright.sync_api import expect

from app.messages import Delta, Started
from tests.console.browser import reply_of, say
from tests.console.conftest import halting

ANSWER = f"""Use **this**:

```python
print("<b>{"wide " * 40}</b>")
```

<img src="x" onerror="alert(1)"> ![a picture](https://example.com/a.png) [a script](javascript:alert(2))"""


def test_an_answer_is_rendered_as_it_grows_and_its_html_stays_text(visit, backend):
    go_on = halting(backend)
    backend.events[1::2] = Delta(ANSWER[:40], [1]), Delta(ANSWER[40:], [2], "stop")
    page = visit("/#chat", viewport={"width": 375, "height": 667})
    say(page, "Code, please")
    answer = reply_of(page, "chat").locator(".answer")
    expect(answer.locator("pre")).to_contain_text("print(")
    go_on.set()

    expect(answer.locator("p").last).to_contain_text('<img src="x" onerror="alert(1)">')
    expect(answer.locator("strong")).to_have_text("this")
    expect(answer.locator("img, b")).to_have_count(0)
    expect(answer.locator("a")).to_have_text(["a picture"])
    assert "monospace" in answer.locator("code").evaluate("code => getComputedStyle(code).fontFamily")
    assert page.locator("#transcript").evaluate("element => element.scrollWidth <= element.clientWidth")
    page.get_by_role("button", name="Plain text").click()
    assert answer.text_content() == ANSWER


def test_json_keeps_its_layout_and_a_failed_rendering_leaves_the_text(visit, backend):
    page = visit("/#chat")
    page.route("**/console/markdown", lambda route: route.fulfill(body="A proxy's page"))
    for text, style in (('{\n  "a": "*b* \\" c"\n}', "prose code"), ("Some **text**", "prose")):
        backend.events = [Started("abc", 5, 2), Delta(text, [1], "stop")]
        say(page, "Hi")
        expect(reply_of(page, "chat").locator(".answer p")).to_have_class(style)
        assert reply_of(page, "chat").locator(".answer").text_content() == text
