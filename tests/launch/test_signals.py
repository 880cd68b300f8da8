"""A signal ends a launch at whatever stage it has reached. Each stage here would last for ever."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack

import psutil
import pytest
from filelock import FileLock

from tests.support.hub import Handler, Hub
from tests.support.project import TRACEMILL, Project, wait_for
from tracemill.errors import FatalError
from tracemill.launch.agent import cpu
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.agent.processes import Process


@pytest.fixture
def stuck(tmp_path, model, own_home, monkeypatch):
    """Gives a project that sticks at a stage, its environment, and a test for having got there."""
    exits = ExitStack()

    def at(stage):
        project, output = Project(tmp_path, model("qwen3")), tmp_path / "output"
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "UV_", "PIP_"))}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        if "install" in stage:
            try:
                cpu.require_supported()
            except FatalError as error:
                pytest.skip(str(error))
            (own_home / "runtimes").unlink()
            project.set(server={"launch": {"device": "cpu"}})
            index = exits.enter_context(socket.create_server(("127.0.0.1", 0)))
            env |= {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{index.getsockname()[1]}", "UV_NO_CACHE": "1"}
            env |= {"UV_HTTP_TIMEOUT": "600"}
            if stage == "install":
                index.settimeout(120)
                return project, env, lambda: exits.enter_context(index.accept()[0])
            exits.enter_context(FileLock(own_home / "runtimes/.lock"))
            return project, env, lambda: "Waiting for another process" in output.read_text()
        if stage == "flag check":
            python = tmp_path / "python"
            python.write_text(f"#!/bin/sh\nsleep 600 &\ntouch {tmp_path}/asked\nwait\n")
            python.chmod(0o755)
            return project.launch(python=str(python)), env, (tmp_path / "asked").exists
        if stage == "download":
            hub, asked, over, send = Hub(), threading.Event(), threading.Event(), Handler.send_file

            def stall(handler, name, *more, **headers):
                if name != "model.safetensors":
                    return send(handler, name, *more, **headers)
                asked.set()
                return over.wait()

            exits.callback(over.set)
            monkeypatch.setattr(Handler, "send_file", stall)
            hub.push("org/model", {path.name: path.read_bytes() for path in model("qwen3").iterdir()})
            return project.set(model={"path": "org/model"}).launch(), env | {"HF_ENDPOINT": hub.url}, asked.is_set
        return project.launch({"load_seconds": 600, "ignore_sigterm": True}), env, project.starts

    with exits:
        yield at


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "stage", "number"),
    [
        ("run", "load", signal.SIGTERM),
        slow("run", "install", signal.SIGTERM),
        slow("run", "flag check", signal.SIGTERM),
        slow("run", "download", signal.SIGTERM),
        ("server start", "flag check", signal.SIGTERM),
        slow("server start", "install", signal.SIGTERM),
        slow("server start", "another's install", signal.SIGTERM),
        slow("server start", "download", signal.SIGTERM),
        slow("server start", "load", signal.SIGTERM),
        slow("server start", "load", signal.SIGINT),
    ],
)
def test_a_signal_ends_the_launch_and_leaves_no_process(stuck, tmp_path, command, stage, number):
    project, env, reached = stuck(stage)
    with (tmp_path / "output").open("w") as output:
        process = subprocess.Popen([TRACEMILL, *command.split(), project.path], env=env, stdout=output, stderr=output)
    try:
        wait_for(reached, 120)
        family = [Process.of(child.pid) for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(number)
        assert process.wait(60) == 1
    finally:
        process.kill()
    said = (tmp_path / "output").read_text()
    assert said.endswith("run again to resume.\n") and "Traceback" not in said
    wait_for(lambda: not any(child.alive() for child in family))
    assert len(project.starts()) == len(ServerFolder.launched()) == (1 if stage == "load" else 0)
