"""Real Chromium, and pages that fail their test if they log an error or reach for another origin."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

# The address bar's popups take half the CPU time of opening a page. This list replaces Playwright's own, so
# it repeats the features that Playwright turns off because they use the network or disturb automation.
DISABLED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "AimEnabled,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PreconnectToSearch,"
    "AvoidCorsURLLoaderRestartOnRedirect,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,"
    "HttpsFirstBalancedModeAutoEnable,HttpsUpgrades,PaintHolding,ThirdPartyStoragePartitioning"
)
FLAGS = [
    f"--disable-features={DISABLED_FEATURES}",
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
REFUSED_REQUEST = "Failed to load resource"  # Chromium's own line for a 4xx, a 5xx or a lost connection
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    """Hold it for one module at most: Playwright keeps an event loop running in this thread."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            pytest.fail("No Chromium: put `chromium` on PATH, or run `playwright install chromium`.", False)
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def watched_page(browser, url, prepare=lambda page: None, **options):
    """A refusal is no error where it is the API's, which the page must show. A missing file is one."""
    origin, problems = f"http://{urlsplit(url).netloc}/", []

    def on_message(message):
        is_refusal = message.text.startswith(REFUSED_REQUEST) and "/console/" not in message.location["url"]
        if message.type == "error" and not is_refusal:
            problems.append(f"{message.text} at {message.location['url']}")

    def on_request(request):
        if not request.url.startswith((origin, "data:")):
            problems.append(f"a request to {request.url}")

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", on_message)
        page.on("pageerror", problems.append)
        page.on("request", on_request)
        prepare(page)
        page.goto(url)
        yield page
    assert not problems


class HeldRequests:
    """Keeps back a page's requests for a URL pattern, from `hold` until `release`."""

    def __init__(self, pattern):
        self._pattern, self._routes, self._is_held = pattern, [], False

    def hold(self, page):
        self._is_held = True
        page.route(
            self._pattern, lambda route: self._routes.append(route) if self._is_held else route.continue_()
        )

    def release(self):
        self._is_held = False
        while self._routes:
            self._routes.pop().continue_()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def choose(page, *models):
    """Press the chips of `models`. The first model of the server is chosen to begin with."""
    for model in models:
        page.locator("#picker").get_by_role("button", name=model, exact=True).click()


def say(page, text):
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def reply_of(page, model):
    return page.get_by_role("article", name=f"Reply of {model}", exact=True).last


def card_of(page, model):
    return page.get_by_role("article", name=model, exact=True)


def statistic(card, term):
    return card.locator("dl > div", has_text=term).locator("dd")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, verb):
    """Press the button that makes an admin page's change, and wait until it is made."""
    dialog = page.get_by_role("dialog").filter(has=page.get_by_role("button", name=verb, exact=True))
    press(dialog, verb)
    expect(dialog).to_have_count(0)


def choose_upload(page, name, path):
    """Fill in the open upload dialog with a folder or a file."""
    page.get_by_label("Name of the adapter or router").fill(name)
    with page.expect_file_chooser() as opened:
        press(page, "Choose a folder" if path.is_dir() else "Choose files")
    opened.value.set_files(path)


def run_example(page, method, path, upload=None):
    """Execute an operation of `/docs`, with the file `upload` if any. Returns the status and body shown."""
    operation = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
    summary = operation.locator(".opblock-summary-control")
    summary.click()
    operation.get_by_role("button", name="Try it out").click()
    if upload:
        operation.get_by_role("button", name="Add string item").click()
        operation.locator("input[type=file]").last.set_input_files(upload)
    operation.get_by_role("button", name="Execute").click()
    response = operation.locator(".live-responses-table .response")
    shown = response.locator(".response-col_status").inner_text(timeout=120_000), response.inner_text()
    summary.click()  # Swagger UI slows down with each operation that is open
    return shown
