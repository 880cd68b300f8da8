"""What another release has left running is neither used nor ended, and the error says how to end it."""

import json
import os
import subprocess
from dataclasses import asdict
from functools import partial

import pytest

from tests.support.project import Project
from tracemill import home
from tracemill.cli import server as server_commands
from tracemill.errors import FatalError, TracemillError
from tracemill.launch.agent.processes import Process
from tracemill.launch.host_refs import host_refs_of
from tracemill.steps.serve import stop_server


@pytest.fixture
def supervisor():
    """A process that the state of format 1 names as a server's supervisor."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        state = {"format_version": 1, "supervisor": asdict(Process.of(process.pid)), "phase": "ready", "life": "a1"}
        (home.folder("servers", "0123456789ab") / "state.json").write_text(json.dumps(state))
        yield process


def test_its_server_is_named_until_the_user_has_stopped_it(project, supervisor):
    project.launch({"die": "it was started"})
    for action in (project.run, server_commands.status, partial(server_commands.stop, force=True)):
        with pytest.raises(FatalError, match=f"another release.*`kill {supervisor.pid}`"):
            action()
    assert supervisor.poll() is None and not project.starts()

    supervisor.terminate()
    supervisor.wait()
    with pytest.raises(TracemillError, match="it was started"):
        project.run()


def test_its_server_does_not_hinder_a_recipe_that_attaches(project, supervisor):
    assert project.run().kind == "published"
    assert supervisor.poll() is None


def test_its_slurm_job_is_named_and_not_cancelled(tmp_path, model, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    scripts = {"squeue": "echo '7|PENDING|None||a|1'", "sbatch": "echo 7", "scancel": f"touch {tmp_path}/cancelled"}
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    project = Project(tmp_path, model("qwen3")).launch(slurm={})

    # The job is submitted as usual, and saved as if by a release of another format.
    def as_format_1(path, content):
        path.write_text(json.dumps({name: value for name, value in content.items() if name != "format_version"}))

    monkeypatch.setattr("tracemill.launch.agent.slurm.write_json", as_format_1)
    for action in (project.run, server_commands.stop):
        with pytest.raises(FatalError, match=r"Another release.*`scancel 7`"):
            action()
    stop_server(project.recipe.uri, host_refs_of(project.recipe.server.launch))
    assert not (tmp_path / "cancelled").exists()
