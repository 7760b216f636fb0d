"""Chromium, kept off the network, and a page in it that may log no error."""

import contextlib
import os
import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="the playground's tests need `pip install playwright`")
expect = playwright.expect
expect.set_options(timeout=30_000)
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium():
    names = filter(None, (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"))
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("the playground's tests need Chromium, on PATH or named in $CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=[*FLAGS, "--disable-sync", "--no-first-run"])


@contextlib.contextmanager
def visiting(browser, client, tab="", **options):
    """Chromium logs what the Content-Security-Policy blocks as an error."""
    home, faults = str(client.base_url), []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(home) or faults.append(sent.url))
        page.goto(f"{home.rstrip('/')}/#{tab}")
        yield page
    assert [fault for fault in faults if "responded with a status of 4" not in str(fault)] == []


def press(page, name):
    page.get_by_role("button", name=name).click()


def field(page, name):
    return page.get_by_role("tabpanel").get_by_label(name).first


def write(page, text):
    page.get_by_role("tabpanel").locator("textarea").fill(text)


def submit(page, text=None, ending="Done"):
    if text is not None:
        write(page, text)
    page.get_by_role("tabpanel").locator(".primary").click()
    expect(page.get_by_role("tabpanel").locator(".status")).to_have_text(ending)


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").last.click()
    return download.value.path().read_bytes()
