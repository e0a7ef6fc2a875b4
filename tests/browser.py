"""A real Chromium, and plain requests, for the dashboard's tests."""

import contextlib
import http.client
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-quic", "--disable-background-networking", "--no-proxy-server"]

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium(host="127.0.0.1"):
    """A browser that can reach nothing but `host`."""
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    path = next(found, None)
    assert path, "the tests need Chromium on PATH"
    with sync_playwright() as driver:
        only = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"
        yield driver.chromium.launch(executable_path=path, args=[*FLAGS, only])


@contextlib.contextmanager
def opened(browser, url, **options):
    """The page, which may not throw, break its policy or ask another host for anything."""
    troubles, origin = [], urlsplit(url).netloc
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("console", lambda line: "Policy" in line.text and troubles.append(line.text))
        page.on("request", lambda it: urlsplit(it.url).netloc != origin and troubles.append(it.url))
        page.goto(url)
        yield page
    assert not troubles


def address(process):
    return process.says(r"the dashboard is at (http://[^/]+/)")[1]


def get(url, method="GET", **headers):
    """The status and the text."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request(method, f"{parts.path}?{parts.query}", headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
