"""A server's start time tells a restart, though each of its HTTP workers has its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import Project, wait_for
from tracemill.dataset.sessions import run_sessions
from tracemill.steps.generate import generate
from tracemill.steps.serve import start_server

WORKERS = [-20 - n / 100 for n in range(101)]


@pytest.mark.parametrize("clock", [0, 3600, -3600], ids=["same clock", "clock ahead", "clock behind"])
def test_several_http_workers_are_no_restart(project, server, clock):
    server.b.worker_starts, server.b.delay = [clock + start for start in WORKERS], 1.5
    project.set(server={"hang_timeout": 1}).run()
    assert len(server.ledger) == 5 and not server.aborted


def test_several_http_workers_of_a_launched_server_share_one_preflight(tmp_path, model):
    run = Project(tmp_path, model("qwen3")).launch({"worker_starts": WORKERS}).planned()
    start_server(run)
    generate(run, 0)
    assert len(run_sessions(run.folder)) == 1


def test_a_restart_that_breaks_no_connection_is_noticed(project, server, caplog):
    gate = project.folder / "gate"
    gate.touch()
    server.b.gate_file, server.b.worker_starts = str(gate), WORKERS
    project.prompts(["Question [gated]"]).set(server={"hang_timeout": 1})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: server.requests and server.running)
        server.b.worker_starts = [600]
        try:
            wait_for(lambda: "it has restarted" in caplog.text)
        finally:
            gate.unlink()
        assert running.result().kind == "published"
