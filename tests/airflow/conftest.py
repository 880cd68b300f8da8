"""One real Airflow, started by `tracemill up` and shared by these tests."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.airflow import Airflow, DagRun
from tests.support.models import with_layers
from tests.support.project import ROOT, TRACEMILL, Project, cli, wait_for
from tests.support.scripted import free_port
from tracemill.launch.agent.network import port_is_free

# One recipe and DAG each, so that no test sees what another has stored.
SCENARIOS = (
    *("one_index", "only_failed", "running", "whole", "marked_failed", "worker_killed", "tuned"),
    *("qwen3-8b", "form", "browser", "steered", "then_retry", "then_stop", "broken", "interrupted"),
    *("over_ssh", "queued", "scheduled", "mended"),
)
NOTIFYING = """
from airflow.sdk import BaseNotifier
from tracemill.airflow import build_dag

class Note(BaseNotifier):
    def notify(self, context):
        print("failed", file=open({file!r}, "a"))

def finished(context):
    print("finished", file=open({file!r}, "a"))

dag = build_dag({recipe!r}, on_failure_callback=Note(), on_success_callback=finished)
"""


def write_dags(dags, home, model):
    """Fill the folder of DAGs. Returns each recipe's project, by name."""
    projects = {}
    for name in SCENARIOS:
        project = projects[name] = Project(dags / name, model("qwen3"), name)
        project.launch({"gate_file": str(project.folder / "gate")})
        project.set(server={"idle_timeout": 20}, generate={"chunk_size": 4, "retries": 1, "retry_delay": 1})
    projects["qwen3-8b"].set(model={"path": str(with_layers(model("qwen3"), home / "model", 12))})
    projects["qwen3-8b"].set(output={"validation_share": 0.4})
    # Its last slot was about twelve hours ago.
    projects["steered"].set(schedule=f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", generate={"retry_delay": 600})
    projects["steered"].set(server={"launch": None, "connection": "keyed", "idle_timeout": 1200, "outage_timeout": 8})
    projects["broken"].set(samplng={}, **{"<img src=x>": 1}, generate={"chunk_size": 0})
    projects["mended"].set(sources=[{"path": "mnded.jsonl"}], server={"idle_timeout": 600})
    (dags / "dags.py").write_text(
        "from tracemill.airflow import build_dags  # Airflow DAGs\n"
        + "".join(f"globals().update(build_dags({str(dags / name)!r}))\n" for name in SCENARIOS if name != "form")
    )
    (dags / "notifying.py").write_text(NOTIFYING.format(recipe=str(projects["form"].path), file=str(home / "notified")))
    shutil.copy(ROOT / "examples/approve_before_publish.py", dags)
    projects["reviewed"] = Project(dags, model("qwen3"), "reviewed").set(server={"connection": "sglang_default"})
    (dags / "housekeeping.py").write_text(
        "from tracemill.airflow import build_housekeeping_dag  # an Airflow DAG\n"
        f"dag = build_housekeeping_dag({str(dags / 'qwen3-8b')!r})\n"
    )
    example = (ROOT / "dags/train_drafter.py").read_text()
    (dags / "train_drafter.py").write_text(example.replace('"recipes"', "NAME").replace("Param(30,", "Param(0.5,"))
    return projects


def write_trainer(programs, home, served):
    """A trainer that copies the drafter `to-train`. It notes whether SGLang still held the GPUs, and vLLM had begun."""
    scripts = {
        "speculators": f'echo "$1 $({TRACEMILL} server status) $(cat {served}/health)" >> {home}/trained\n'
        f"mkdir -p output/checkpoints; cp -rT {home}/to-train output/checkpoints/checkpoint_best",
        "python": "true",  # which joins the splits
        "vllm": f'cd {served}; echo "$1" > health; exec {sys.executable} -m http.server -b 127.0.0.1',
    }
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)


@pytest.fixture(scope="package")
def running_airflow(tmp_path_factory, new_home, model):
    """Also checks that Airflow listens only on loopback, and that Ctrl-C during a run leaves nothing behind."""
    dags = tmp_path_factory.mktemp("dags")
    home = new_home()
    port = free_port()
    projects = write_dags(dags, home, model)
    write_trainer(dags, home, served=tmp_path_factory.mktemp("vllm"))
    env = os.environ | {"TRACEMILL_HOME": str(home), "PATH": f"{dags}:{os.environ['PATH']}"}
    with subprocess.Popen(
        [TRACEMILL, "up", "--dags", dags, "--port", str(port)], env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            assert f"http://127.0.0.1:{port}" in up.stdout.readline()
            airflow = Airflow(f"http://127.0.0.1:{port}", up.stdout.readline().split()[-1], home, projects)
            airflow.viewers_password = up.stdout.readline().split()[-1]
            wait_for(lambda: airflow.call("GET", "dags")["total_entries"] == len(SCENARIOS) + 3, 120)
            assert addresses_listened_on(up.pid) == {"127.0.0.1"}
            yield airflow
            left_running = DagRun(airflow, "interrupted", "[gated]")
            wait_for(left_running.project.ledger, 180)
        finally:
            up.send_signal(signal.SIGINT)
            assert up.wait(60) == 0
    assert port_is_free("127.0.0.1", port) and "No server is running" in cli("server", "status", env=env)


def addresses_listened_on(pid):
    """By the descendants of this process."""
    addresses = set()
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            addresses |= {socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"}
    return addresses


@pytest.fixture
def airflow(running_airflow, monkeypatch):
    monkeypatch.setenv("TRACEMILL_HOME", str(running_airflow.home))
    return running_airflow


@pytest.fixture
def page(airflow, tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=300_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_context(viewport={"width": 1500, "height": 1100}).new_page()
        page.set_default_timeout(300_000)
        page.shots = Path(os.environ.get("SCREENSHOTS") or tmp_path)
        yield page
        page.screenshot(path=page.shots / "last.png")
