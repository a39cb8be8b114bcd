"""The console in Chromium. Set SCREENSHOTS to a folder to keep pictures of each state."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

MARKUP = """<img src=x onerror="document.title='taken'"><b>bold</b>"""
QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"
WIDE, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844}
expect.set_options(timeout=40_000)


@contextmanager
def browsing():
    """Give a page that agrees to every question. It fails on a script's error, or another host."""
    errors, hosts = [], set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport=WIDE, timezone_id="Asia/Kolkata")
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
        yield page
        browser.close()
    assert (errors, len(hosts)) == ([], 1)


def see(page, text, name):
    """Wait for a text. The page must have taken no data for markup, and must fit a phone."""
    expect(page.locator("body")).to_contain_text(text)
    assert not page.locator("main img, main b").count()
    for size, kind in (PHONE, "phone"), (WIDE, "wide"):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(500)
            page.screenshot(path=Path(folder, f"{name}-{kind}.png"), full_page=True)


def go(page, tab):
    page.locator("nav").get_by_role("link", name=tab, exact=True).click()


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def submit(within, button, **fields):
    for name, value in fields.items():
        within.locator(f"[name={name}]").fill(str(value))
    within.get_by_role("button", name=button, exact=True).click()


def act(page, button, outcome="done", within=None, **fields):
    """Press a button, and wait for the command that it starts."""
    notice = page.locator("#notice")
    notice.evaluate("element => element.querySelector('button')?.click()")  # the one before
    expect(notice).to_be_empty()
    submit(within or page, button, **fields)
    expect(notice.locator(".pill")).to_have_text(
        outcome if outcome == "running" else re.compile("done|failed|stopped")
    )
    assert notice.locator(".pill").inner_text() == outcome, notice.inner_text()
    return notice.inner_text()


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return Path(download.value.path()).read_text()
