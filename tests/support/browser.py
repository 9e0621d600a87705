"""Open a page in headless Chromium, which can reach no host."""

import shutil
from contextlib import contextmanager
from pathlib import Path

CHROMIUM = shutil.which("chromium")
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}


@contextmanager
def launched():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline, timeout=180_000)


def open_page(browser, path, viewport=LAPTOP):
    """Return the page, after seeing that it is whole, silent, self-contained and fits its width."""
    url = Path(path).absolute().as_uri()
    page = browser.new_page(viewport=viewport)
    page.set_default_timeout(120_000)
    complaints, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(str(complaint)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    assert complaints == []
    assert [each for each in requests if not each.startswith("data:")] == [url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    assert page.locator("script").count() == 0
    return page
