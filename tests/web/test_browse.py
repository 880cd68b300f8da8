"""A reviewer's journeys in real Chromium, through `tracemill browse` on S3."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.project import TRACEMILL
from tracemill.dataset.forgetting import forget
from tracemill.recipe.connections import Connections

pytestmark = pytest.mark.slow

LETTER = "Dear Ms  Zebulon,\n\nyour <img src=x> order\nis late."
WIDE = {"width": 1920, "height": 1080}
PHONE = {"width": 390, "height": 844}


@pytest.fixture
def tab():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program).new_context(viewport=WIDE)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(90_000)
        yield context.new_page()


@contextmanager
def browsing(uri):
    with subprocess.Popen([TRACEMILL, "browse", uri, "--port", "0"], stdout=subprocess.PIPE, text=True) as served:
        try:
            yield served.stdout.readline().split()[-1]
        finally:
            served.send_signal(signal.SIGINT)


def assert_fits(tab, name):
    """Nothing lies to the right of the window, wide or narrow. SCREENSHOTS may name a folder for pictures."""
    overflowing = "[...document.querySelectorAll('html, section')].filter(e => e.scrollWidth > e.clientWidth).length"
    for size in (PHONE, WIDE):
        tab.set_viewport_size(size)
        if folder := os.environ.get("SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{name}-{size['width']}.png"))
        assert tab.evaluate(overflowing) == 0, (name, size)
        assert all(cell.bounding_box()["width"] > 300 for cell in tab.locator("td.title").all()[:1])


def test_from_a_diff_to_its_rows_through_search_and_sorting_to_a_withdrawn_link(project, s3, tab):
    def publish(count, level, word):
        rows = [{"id": n, "prompt": f"Question {n} of 5", "level": level if n == 2 else 0} for n in range(count)]
        rows += [{"id": "letter", "prompt": LETTER}, {"id": "long", "prompt": "Question [long]"}]
        system = {"replace": f"{'Be careful. ' * 40}Be {word}.{' Check your work.' * 40}"}
        sources = [{"path": "set.jsonl", "keep_columns": ["level"]}, {"path": "other.jsonl", "system": system}]
        return project.prompts(rows).prompts(["Hello"], "other.jsonl").set(sources=sources).run().version

    def click(name):
        tab.get_by_role("link", name=name, exact=True).first.click()

    project.set(output={"uri": s3.uri})
    publish(6, 1, "brief")
    version = publish(60, 2, "thorough")
    rows, titles = tab.locator("#rows"), tab.locator("td.title a")
    with browsing(project.recipe.uri) as url:
        tab.goto(url)
        assert_fits(tab, "versions")
        click("Changes")
        expect(tab.locator("#settings ins").last).to_have_text("thorough.")
        expect(tab.locator("#settings ins").last).to_be_in_viewport()
        assert_fits(tab, "diff")
        click("Show 55 added rows")
        click("Next")
        expect(rows).to_contain_text("Rows 51 to 55 of 55")
        tab.get_by_label("Change").select_option("changed")
        tab.get_by_role("button", name="Find").click()
        click("Question 2 of 5")
        expect(tab.locator(".differs dd")).to_have_text(['{"level":1}', '{"level":2}'])
        assert_fits(tab, "changed")

        tab.goto(f"{url}?version=latest")
        tab.evaluate("text => navigator.clipboard.writeText(text)", LETTER)
        tab.get_by_label("Search").press("Control+V")
        tab.keyboard.press("Enter")
        expect(titles).to_have_text([LETTER])
        tab.get_by_label("Search").fill(titles.inner_text())  # as copied from the list, with single spaces
        tab.keyboard.press("Enter")
        tab.wait_for_url(re.compile(r"Ms\+Zebulon"))
        expect(titles).to_have_text([LETTER])
        letter = url + titles.get_attribute("href")

        tab.get_by_label("Search").fill("question")
        tab.keyboard.press("Enter")
        expect(rows).to_contain_text("Rows 1 to 50 of 61")
        click("Tokens")
        expect(titles.first).to_have_text("Question [long]")
        assert_fits(tab, "rows")
        second = titles.nth(1).inner_text()
        titles.first.click()
        click("Next")
        expect(tab.locator("#neighbours")).to_contain_text("Row 2 of 61")
        tab.reload()
        expect(tab.locator("pre").first).to_contain_text(second)
        assert_fits(tab, "row")
        kept = tab.url
        click("Previous")
        click("Back to the list")
        expect(tab.get_by_label("Search")).to_have_value("question")
        expect(tab.get_by_label("Order")).to_have_value("most_tokens")

        tab.goto(url)
        click("Report")
        expect(tab.frame_locator("iframe").locator("#top")).to_contain_text(version)

        list(forget(project.recipe, Connections(), None, ["letter"], apply=True))
        tab.goto(kept)
        expect(tab.locator("header .warning")).to_contain_text(f"{version} was withdrawn")
        expect(tab.locator("pre").first).to_contain_text(second)
        tab.goto(letter)
        expect(tab.get_by_role("alert")).to_contain_text("taken down")
        click("All versions")
        click("The last full run")
        click("Browse the rows")
        expect(rows).to_contain_text("Rows 1 to 50 of 62")
