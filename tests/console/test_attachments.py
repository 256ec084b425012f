import base64

from playwright.sync_api import expect

from app.messages.images import split_content
from tests.console.browser import say
from tests.images.models import data_url, file_of, noise

FILES = [file_of(noise(8, 8, seed)) for seed in range(4)]
SEND_FILE = """(element, [kind, data, type]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "<b>file", { type }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
  element.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_images_are_attached_pasted_and_dropped_and_stay_in_the_history(visit, backend):
    page = visit("/#chat")
    prompt, tray = page.locator("#prompt"), page.locator("#attachments button")
    chosen = [{"name": "a.png", "mimeType": "image/png", "buffer": data} for data in FILES[:2]]
    page.locator("#image-files").set_input_files(chosen)
    for count, kind in (2, "paste"), (3, "drop"):
        expect(tray).to_have_count(count)
        prompt.evaluate(SEND_FILE, [kind, base64.b64encode(FILES[count]).decode(), "image/png"])
    expect(tray).to_have_count(4)
    prompt.evaluate(SEND_FILE, ["drop", "aGk=", "text/csv"])
    expect(page.locator("#not-attached")).to_contain_text("not <b>file")
    tray.first.click()

    say(page, "What are these?")
    expect(page.locator(".answer")).to_have_text(["Hello"])
    expect(tray).to_have_count(0)
    expect(page.locator(".prompt img").first).to_have_js_property("naturalWidth", 8)
    page.reload()
    say(page, "And now?")
    expect(page.locator(".answer")).to_have_text(["Hello"] * 2)
    chat = backend.requests[-1].prompt
    *images, text = split_content(chat.messages[0]["content"], chat.images)
    assert ([image.url for image in images], text) == (list(map(data_url, FILES[1:])), "What are these?")
