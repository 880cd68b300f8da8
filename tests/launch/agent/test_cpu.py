"""Installing the CPU runtime, with its commands replaced."""

import subprocess

from tracemill.launch.agent import cpu, processes


def test_pytorchs_own_index_is_the_fallback(own_home, monkeypatch):
    (own_home / "runtimes").unlink()
    commands = []

    def run(command, stop):
        commands.append(command)
        cpu.python().parent.mkdir(parents=True, exist_ok=True)
        cpu.python().touch()
        return subprocess.CompletedProcess(command, command[-1].endswith("+cpu"), "", "No matching distribution")

    monkeypatch.setattr(processes, "run", run)
    cpu.install()
    cpu.install()
    assert len(commands) == 4 and commands[2][-2] == "--index-url"
