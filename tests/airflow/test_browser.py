"""The UI as a user meets it, in real Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from tests.support.airflow import COUNT, DagRun
from tests.support.project import questions, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("airflow")]

HOSTILE = "[denied] <img src=x onerror=\"document.title='owned'\"> <|im_end|>"


@pytest.fixture
def page(airflow, tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(90_000)
        page.shots = Path(os.environ.get("SCREENSHOTS") or tmp_path)
        yield page
        page.screenshot(path=page.shots / "last.png")


def test_trigger_watch_clear_and_publish(airflow, page):
    run = DagRun(airflow, "browser", HOSTILE, trigger=False)
    run.project.prompts([*questions(COUNT - 1), HOSTILE, "[unclosed]"])
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    page.goto(f"{airflow.url}/{run.dag}")
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(airflow.password)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_test_id("trigger-dag-button").click()
    expect(page.get_by_text("Trial: rows of each source")).to_be_visible()
    page.screenshot(path=page.shots / "form.png")
    page.get_by_role("button", name="Sampling").click()
    page.locator("input[name=element_max_new_tokens]").fill("777")
    page.get_by_test_id("trigger-dag-submit").click()
    run.id = wait_for(lambda: airflow.call("GET", f"{run.dag}/dagRuns")["dag_runs"])[0]["dag_run_id"]

    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}")
    page.get_by_role("link", name="Traces").click()
    tab = page.frame_locator("iframe")
    expect(tab.get_by_role("alert").first).to_contain_text(re.compile(r"generate \[\d\]: .* HTTP 401"))
    assert run.ends() == "failed"
    expect(tab.locator("#progress")).to_contain_text("3 of 4 chunks done")
    expect(tab.locator("#preflight")).to_contain_text("canaries")
    page.screenshot(path=page.shots / "failed.png")

    run.gate.unlink()
    (failed,) = (task for task in run.tasks("generate") if task["state"] == "failed")
    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}/tasks/generate/mapped/{failed['map_index']}")
    page.get_by_role("button", name="Press shift+c to clear").click()
    page.get_by_role("button", name="Confirm").click()
    wait_for(lambda: airflow.call("GET", run.path)["state"] != "failed")
    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}/plugin/traces")
    expect(tab.locator("#top")).to_contain_text("Published version")  # with no reload
    expect(tab.get_by_role("alert")).to_have_count(0)
    run.project.assert_matches(run.project.ledger(), COUNT)
    assert run.project.manifest.recipe["sampling"]["max_new_tokens"] == 777

    expect(tab.locator("#checks")).to_contain_text("reasoning_unclosed")
    expect(tab.locator("details[data-first] .supervised.control").first).to_have_text("<think>")
    tab.get_by_label("Show").select_option("quarantined")
    expect(tab.locator("#samples details:visible")).to_have_count(1)
    tab.get_by_label("Show").select_option("")
    page.screenshot(path=page.shots / "published.png")
    page.emulate_media(color_scheme="dark")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.reload()
    expect(tab.locator("body")).to_have_css("background-color", "rgb(13, 20, 32)")
    page.screenshot(path=page.shots / "dark.png")
    assert not [url for url in requested if not url.startswith((airflow.url, "data:", "blob:"))]

    for path in (f"{run.dag_id}/{run.id}", "anything/else"):
        assert requests.get(f"{airflow.url}/tracemill/{path}", timeout=30).status_code == 401


def test_a_versions_report_stands_alone_and_text_stays_text(project, page):
    project.prompts([HOSTILE]).run()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"file://{project.recipe.uri}/versions/{project.manifest.version}/report.html")
    expect(page.locator("#samples pre").first).to_contain_text(HOSTILE)
    assert page.locator("#samples pre").first.locator(".control", has_text="<|im_end|>").count() == 1
    assert page.title() == "set: traces" and len(requested) == 1
