"""The UI as a user meets it, in real Chromium."""

import json
import os
import re
import signal
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
import requests
from playwright.sync_api import expect

from tests.support.airflow import COUNT, DagRun
from tests.support.browser import log_in, press, shoot
from tests.support.project import questions, wait_for
from tests.support.s3 import KEY, SECRET

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("airflow")]

HOSTILE = "[denied] <img src=x onerror=\"document.title='owned'\"> <|im_end|>"


def nth_run(run, number):
    """The id of the DAG's run of this number, once there is one."""

    def from_there_on():
        return run.airflow.call("GET", f"{run.dag}/dagRuns?order_by=id")["dag_runs"][number - 1 :]

    return wait_for(from_there_on, 300)[0]["dag_run_id"]


def buttons(tab):
    return tab.locator("#actions summary")


def test_trigger_watch_retry_and_publish(airflow, page):
    run = DagRun(airflow, "browser", HOSTILE, trigger=False)
    run.project.prompts([*questions(COUNT - 2), HOSTILE, "[unclosed]"])
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    log_in(page, airflow, run.dag)
    page.get_by_test_id("trigger-dag-button").click()
    expect(page.get_by_text("Trial: rows of each source")).to_be_visible()
    expect(page.get_by_text("As in the recipe", exact=True)).to_be_visible()
    shoot(page, "form")
    # The form that is open knows nothing of this edit.
    run.project.prompts(["Added late"], "late.jsonl").set(sources=[{"path": "browser.jsonl"}, {"path": "late.jsonl"}])
    run.project.set(budget={"tokens": 99_000}, sampling={"temperature": 0.25})
    page.get_by_role("button", name="Sampling").click()
    page.locator("input[name=element_max_new_tokens]").press_sequentially("1,777")
    page.get_by_test_id("trigger-dag-submit").click()
    run.id = nth_run(run, 1)

    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}")
    page.get_by_role("link", name="Traces").click()
    tab = page.frame_locator("iframe")
    expect(tab.get_by_role("alert").first).to_contain_text(re.compile(r"Chunk \d failed: .* HTTP 401"))
    assert run.ends() == "failed"
    (failed,) = (task for task in run.tasks("generate") if task["state"] == "failed")
    assert failed["rendered_map_index"].partition(" of")[0] in tab.get_by_role("alert").inner_text().lower()
    expect(tab.locator("#progress")).to_contain_text("3 of 4 chunks done")
    expect(tab.locator("#preflight")).to_contain_text("canaries")
    expect(tab.locator("#overrides p")).to_have_text([re.compile("max_new_tokens: 1,777, where the recipe has")])
    expect(buttons(tab)).to_have_text(["Retry what failed", "Publish what is finished", "Start a new run"])
    shoot(page, "failed")
    only_an_editor_steers(airflow, page, run)

    run.gate.unlink()
    press(tab, "Retry what failed")
    expect(tab.locator("#top")).to_contain_text("Published version")  # with no reload
    expect(tab.get_by_role("alert")).to_have_count(0)
    run.project.assert_matches(run.project.ledger(), COUNT)
    assert sorted(task["try_number"] for task in run.tasks("generate")) == [1, 1, 1, 2]
    sampling, budget = (run.project.manifest.recipe[name] for name in ("sampling", "budget"))
    assert (sampling["max_new_tokens"], sampling["temperature"], budget["tokens"]) == (1777, 0.25, 99_000)

    expect(tab.locator("#checks")).to_contain_text("reasoning_unclosed")
    expect(tab.locator("details[data-first] .supervised.control").first).to_have_text("<think>")
    tab.get_by_label("Show").select_option("quarantined")
    expect(tab.locator("#samples details:visible")).to_have_count(1)
    tab.get_by_label("Show").select_option("")
    shoot(page, "published")
    page.emulate_media(color_scheme="dark")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.reload()
    expect(tab.locator("body")).to_have_css("background-color", "rgb(13, 20, 32)")
    shoot(page, "dark")
    assert not [url for url in requested if not url.startswith((airflow.url, "data:", "blob:"))]

    for path in (f"{run.dag_id}/{run.id}", run.dag_id, "anything/else"):
        assert requests.get(f"{airflow.url}/tracemill/{path}", timeout=30).status_code == 401


def only_an_editor_steers(airflow, page, run):
    url, stop = f"{airflow.url}/tracemill/{run.dag_id}/{quote(run.id)}", {"X-Tracemill-Action": "stop"}
    with page.context.browser.new_page() as viewer:
        log_in(viewer, airflow, f"{run.dag}/runs", "viewer")
        viewer.goto(url)
        expect(viewer.locator("#actions")).to_have_text(re.compile(r"^\s*Browse the rows\s+Versions\s*$"))
        for action in ("stop", "new"):
            assert viewer.request.post(url, headers={"X-Tracemill-Action": action}).status == 403
    # Another port is another origin, and the browser sends it the editor's cookie all the same.
    (run.project.folder / "index.html").write_text(f'<form method="post" action="{url}"><button>Go</button></form>')
    files = partial(SimpleHTTPRequestHandler, directory=run.project.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site, page.context.new_page() as other:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        other.goto(f"http://127.0.0.1:{site.server_port}")
        send = "([url, headers]) => fetch(url, {method: 'POST', credentials: 'include', headers}).catch(String)"
        assert "Failed to fetch" in other.evaluate(send, [url, stop])
        other.get_by_role("button").click()
        expect(other.locator("body")).to_contain_text("Use the buttons in the Traces tab")
        site.shutdown()
    assert not [key for key in run.project.storage.list("work/runs") if key.endswith("closed.json")]


@pytest.mark.lengthy
def test_a_mended_recipe_a_frozen_server_and_a_stopped_trial(airflow, page):
    run, tab = DagRun(airflow, "mended", "[gated]", trigger=False), page.frame_locator("iframe")
    project, top = run.project, tab.locator("#top")
    log_in(page, airflow, run.dag)
    page.get_by_test_id("trigger-dag-button").click()
    page.locator("input[name=element_trial_rows]").press_sequentially(str(COUNT))
    page.get_by_role("button", name="Budget").click()
    page.locator("input[name=element_budget_tokens]").press_sequentially("50,000,000")
    shoot(page, "numbers")
    page.get_by_test_id("trigger-dag-submit").click()
    run.id = nth_run(run, 1)
    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}/plugin/traces")
    expect(tab.get_by_role("alert")).to_contain_text("mnded.jsonl")
    expect(tab.locator("#overrides")).to_contain_text("budget_tokens: 50,000,000")
    expect(buttons(tab)).to_have_text(["Retry what failed", "Start a new run"])

    project.set(sources=[{"path": "mended.jsonl"}], output={"exports": ["specforg"]})
    expect(top).to_contain_text(re.compile(r"A new run would be refused.*Did you mean specforge\?", re.S))
    wait_for(lambda: "broken recipe" in str(airflow.call("GET", run.dag)["tags"]), 300)
    project.set(output={"exports": None})
    expect(top).to_contain_text("The recipe has changed since this run began: sources.")
    expect(buttons(tab)).to_have_text(["Start a new run"])
    shoot(page, "changed")
    press(tab, "Start a new run")
    expect(buttons(tab)).to_have_count(0)
    assert airflow.steer(run, "new").status_code == 409
    run.id = nth_run(run, 2)
    tab.get_by_role("link", name="Go to the newest run").click()

    expect(top).to_contain_text(f"This is the run {run.id}.")
    expect(top).to_contain_text(f"Rows done {COUNT - 1} of {COUNT}")
    server = project.starts()[-1]["pid"]
    os.kill(server, signal.SIGSTOP)
    try:
        expect(top).to_contain_text(re.compile(r"Waiting for the server.*has been silent for \d+ s", re.S))
        expect(tab.locator("#servers")).to_contain_text("silent for")
        shoot(page, "frozen")
    finally:
        os.kill(server, signal.SIGCONT)
    expect(top).to_contain_text("Generating")

    press(tab, "Stop the trial")
    expect(top).to_contain_text(re.compile("Trial stopped early.*1 prompt left.*no projection", re.S))
    expect(tab.locator("#projection")).to_be_empty()
    expect(buttons(tab)).to_have_text(["Start a new run"])
    shoot(page, "stopped-trial")
    run.gate.unlink()
    press(tab, "Start a new run")
    tab.get_by_role("link", name="Go to the newest run").click()
    expect(top).to_contain_text(re.compile(r"Trial finished.*Paid tokens kept\s+100.0%", re.S))
    expect(tab.locator("#projection")).to_contain_text(f"{COUNT} prompts, about")
    run.id = nth_run(run, 3)
    assert run.ends() == "success" and len(project.ledger()) == COUNT


def copied(page, tab):
    """Empty if the click came before the page had settled, or the clipboard is not written yet."""
    tab.locator(".command").get_by_role("button").click()
    return page.evaluate("navigator.clipboard.readText()")


def reloaded(page, part):
    page.reload()
    return part.inner_text()


@pytest.mark.lengthy
def test_an_outage_a_stop_and_the_rows_on_s3(airflow, page, s3, serve):
    run = DagRun(airflow, "steered", "[gated]", trigger=False)
    server, project = serve(api_key="open-sesame", gate_file=str(run.gate)), run.project
    project.prompts([*questions(57), 5, HOSTILE.partition(" ")[2], "[unclosed]", *questions(8, "[gated]")])
    project.set(output={"uri": s3.uri, "connection": "lake"}, generate={"chunk_size": 34})
    extra = json.dumps({"endpoint_url": s3.relay.url})
    airflow.call("POST", "connections", connection_id="lake", conn_type="aws", login=KEY, password=SECRET, extra=extra)
    airflow.call(
        "POST", "connections", connection_id="keyed", conn_type="sglang", host=server.url, password="open-sesame"
    )

    log_in(page, airflow, "connections")
    page.set_viewport_size({"width": 1100, "height": 1100})
    line = page.get_by_role("row").filter(has_text="keyed")
    with page.expect_response("**/connections/test") as tested:
        line.get_by_role("button", name="Test Connection").click()
    assert tested.value.json()["status"] is True, tested.value.text()
    line.get_by_role("button", name="Edit Connection").click()
    expect(page.get_by_text("API key", exact=True)).to_be_visible()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        frozen = {"connection_id": "frozen", "conn_type": "sglang", "host": f"127.0.0.1:{silent.getsockname()[1]}"}
        assert "has not answered within 25 s" in airflow.call("POST", "connections/test", **frozen)["message"]

    run.trigger({"temperature": 0.5})
    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}/plugin/traces")
    tab = page.frame_locator("iframe")
    expect(tab.locator("#top")).to_contain_text(re.compile("This DAG is paused.*This run is queued", re.S))
    airflow.call("PATCH", run.dag, is_paused=False)
    expect(tab.locator("#top")).to_contain_text("Rows done 59 of 67")
    expect(tab.locator("#servers")).to_contain_text("8 in flight")
    shoot(page, "running")
    tab.get_by_role("link", name="Browse the rows").click()
    expect(tab.locator("#rows")).to_be_visible()
    # A reply is counted a moment before it reaches S3.
    wait_for(lambda: "Rows 1 to 50 of 60" in reloaded(page, tab.locator("#rows")))
    tab.get_by_role("link", name=re.compile("^run ")).click()

    server.stop()
    expect(tab.locator("#top")).to_contain_text("No server is answering")
    shoot(page, "outage")
    expect(tab.locator("#top .alert")).to_have_text([re.compile("Chunks 1, 2 will be tried again: No server has")])
    press(tab, "Stop and publish")
    expect(tab.locator("#top")).to_contain_text("Published the partial version")
    expect(tab.locator("#top")).to_contain_text("Only a run with temperature 0.5 goes on from here")
    assert run.ends() == "success" and airflow.call("GET", f"{run.dag}/dagRuns")["total_entries"] == 1
    project.set(output={"connection": None}).assert_matches(server.ledger, 58)
    shoot(page, "partial")

    page.goto(f"{airflow.url}/{run.dag}")
    page.get_by_role("link", name="Data set").click()
    expect(tab.locator("#versions .tag")).to_have_text(["latest", "partial"])
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    assert wait_for(lambda: copied(page, tab), 300).endswith("--export speculators --connection lake")
    shoot(page, "versions")
    tab.get_by_role("link", name=project.manifest.version).click()
    expect(tab.locator("#rows")).to_contain_text("Rows 1 to 50 of 60")
    shoot(page, "rows")
    tab.get_by_role("link", name="Next").first.click()
    expect(tab.locator("#rows")).to_contain_text(re.compile(r"Rows 51 to 60 of 60.*line 58\s+it is 5", re.S))
    tab.get_by_label("Search").fill("<IMG src")
    tab.get_by_role("button", name="Find").click()
    expect(tab.locator("#rows")).to_contain_text("Rows 1 to 1 of 1")
    tab.locator("#rows td.title a").click()
    expect(tab.locator("pre").first).to_contain_text(HOSTILE.partition(" ")[2])
    expect(tab.locator(".supervised.control").first).to_have_text("<think>")
    expect(tab.locator("img")).to_have_count(0)
    shoot(page, "row")
    page.reload()
    expect(tab.locator("pre").first).to_contain_text(HOSTILE.partition(" ")[2])
    signed_out = requests.get(page.frames[1].url, headers={"Accept": "text/html"}, timeout=30)
    assert "/auth/login?next=%2Ftracemill%2F" in signed_out.url and "view%3Drow%26" in signed_out.url
    tab.get_by_role("button", name="Copy link").click()
    link = wait_for(lambda: "#?" in (text := page.evaluate("navigator.clipboard.readText()")) and text)
    with page.context.browser.new_context() as signed_out:
        colleague = signed_out.new_page()
        log_in(colleague, airflow, link.removeprefix(f"{airflow.url}/"))
        expect(colleague.frame_locator("iframe").locator("pre").first).to_contain_text(HOSTILE.partition(" ")[2])

    page.goto(f"{airflow.url}/dags/tracemill_broken/plugin/dataset")
    errors = tab.get_by_role("alert").inner_text().splitlines()
    assert len(errors) == 4 and "  samplng: unknown key. Did you mean sampling?" in errors
    assert any(line.startswith("  <img src=x>: unknown key.") for line in errors)
    shoot(page, "broken")
    assert not [path for path in airflow.home.rglob("*.log") if "open-sesame" in path.read_text()]


@pytest.mark.lengthy
def test_a_versions_report_stands_alone_and_text_stays_text(project, page):
    project.prompts([HOSTILE]).run()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"file://{project.recipe.uri}/versions/{project.manifest.version}/report.html")
    expect(page.locator("#samples pre").first).to_contain_text(HOSTILE)
    assert page.locator("#samples pre").first.locator(".control", has_text="<|im_end|>").count() == 1
    assert page.title() == "set: traces" and len(requested) == 1
