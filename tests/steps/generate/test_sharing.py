"""Chunks share a server's slots, on whichever hosts they run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.project import not_in_ci, questions, wait_for
from tracemill.dataset.runs.progress import all_progress
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.serve import start_server

CHUNK = """
import sys
from tracemill.recipe.connections import Connections
from tracemill.steps.generate import generate
from tracemill.steps.run import Run
uri, run, index = sys.argv[1:]
generate(Run.open({"uri": uri, "connection": None, "run": run}, Connections()), int(index))
"""


def test_small_chunks_overlap_to_fill_the_slots(project, server):
    server.b.delay, server.b.slots = 1, 6
    project.prompts(questions(24)).set(generate={"chunk_size": 4}).run()
    assert 6 < server.most_running <= 12  # a queue of two, and two chunks may take the same room


def test_a_later_chunk_that_is_ready_first_lets_the_earlier_one_fill_an_idle_server(project, server, monkeypatch):
    monkeypatch.setattr("tracemill.steps.generate.line.SHARE_SECONDS", 60)
    monkeypatch.setattr("tracemill.steps.generate.line._TRUSTED_SECONDS", 60)
    start_server(run := project.prompts(questions(8)).set(generate={"chunk_size": 4}).planned())
    with ThreadPoolExecutor() as pool:
        later = pool.submit(generate, run, 1)
        wait_for(lambda: any(state.up for progress in all_progress(run.folder) for state in progress.servers))
        assert not server.requests
        generate(run, 0)
        later.result()
    assert len(server.ledger) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "concurrency"), [("sglang", None), not_in_ci("sglang", 8), not_in_ci("vllm", 8), ("router", 8)]
)
def test_chunks_on_other_hosts_wait_for_room(project_for, new_home, flavor, concurrency):
    project, server = project_for("qwen3", flavor=flavor, slots=6)
    server.b.gate_file = str(gate := project.folder / "gate")
    gate.touch()
    project.prompts(questions(36, "[gated]")).set(generate={"chunk_size": 12, "concurrency": concurrency})
    start_server(run := project.planned())

    def is_connected(index):
        progress = {each.index: each for each in all_progress(run.folder)}
        return index in progress and any(each.up for each in progress[index].servers)

    with ExitStack() as stack:
        stack.callback(Path.unlink, gate, missing_ok=True)
        workers = []
        for index in range(3):
            command = [sys.executable, "-c", CHUNK, run.recipe.uri, run.id, str(index)]
            workers.append(subprocess.Popen(command, env=os.environ | {"TRACEMILL_HOME": str(new_home())}))
            stack.callback(workers[-1].kill)
            wait_for(lambda index=index: is_connected(index) and len(server.running) >= 8, 120)
        assert len(server.running) == 8
        gate.unlink()
        assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    assert conclude(run).kind == "published" and len(project.rows()) == 36
