"""Replicas, and prefill and decode behind a real router, on this host and around the scripted server."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.project import Project, cli, questions, wait_for
from tracemill.cli.launch import outlook_of
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent import network
from tracemill.launch.agent.control import free_ports
from tracemill.launch.agent.folder import ServerFolder
from tracemill.steps.prepare import prepare


@pytest.fixture
def project(tmp_path, model, monkeypatch):
    """On a host with eight GPUs."""
    (program := tmp_path / "bin/nvidia-smi").parent.mkdir()
    program.write_text("#!/bin/sh\n" + "".join(f"echo {n}, GPU-{n}, 4, 81559\n" for n in range(8)))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    return Project(tmp_path, model("qwen3"))


def states():
    return [folder.state() for folder in ServerFolder.launched()]


def assert_nothing_is_left():
    for state in states():
        assert not state.running and not state.server.session()
        assert all(network.port_is_free("127.0.0.1", port) for port in state.command.all_ports.values())


@pytest.mark.parametrize(
    ("launch", "gpus"),
    [
        ({"replicas": 2}, ["0", "1"]),
        ({"replicas": "auto", "args": {"tp": 2}}, ["01", "23", "45", "67"]),
        ({"replicas": "auto", "args": {"tp": 2, "base_gpu_id": 3}}, ["34", "56"]),
        ({"replicas": "auto", "env": {"CUDA_VISIBLE_DEVICES": "7,5"}}, ["7", "5"]),
        ({"replicas": "auto", "device": "cpu"}, [""]),
        ({"replicas": 2, "device": "cpu"}, ["", ""]),
        ({"args": {"tp": 2}, "prefill": {"replicas": 2}, "decode": {"args": {"tp_size": 4}}}, ["", "01", "23", "4567"]),
    ],
)
def test_each_process_has_gpus_ports_and_an_identity_of_its_own(project, launch, gpus):
    topology, servers = project.launch(port=31000, **launch).launch_plan()
    processes = [process for server in servers for process in server]
    assert ["".join(gpu.index for gpu in process.gpus) for process in processes] == gpus
    ports = [port for n, each in enumerate(servers) for port in topology.fixed_ports(each, n).values()]
    assert len(set(ports)) == len(ports) and len({process.identity for process in processes}) == len(processes)


def test_dp_attention_gets_ports_of_its_own_for_each_side(project):
    launch = {"args": {"tp": 2, "attn_dp_size": 2}, "prefill": {}, "decode": {"replicas": 2}}
    output = cli("check", project.launch(port=30000, **launch).path)
    assert re.findall(r"Process:  (?:prefill|decode).*; (.*)", output) == [
        "ports 30002, 30003, 30004 and the 13 after it",
        "ports 30018, 30019 and the 13 after it",
        "ports 30033, 30034 and the 13 after it",
    ]
    assert re.findall(r"--dist-init-addr 127.0.0.1:(\d+)", output) == ["30004", "30019", "30034"]
    assert "30002 30003 --decode http://127.0.0.1:30018 --decode http://127.0.0.1:30033" in output


@pytest.mark.parametrize(
    ("launch", "kind", "message"),
    [
        ({"replicas": 3, "args": {"tp_size": 4}}, FatalError, "need 12 GPUs, and 8 are visible"),
        ({"prefill": {"args": {"tp": 8}}, "decode": {}}, FatalError, "need 9 GPUs, and 8 are visible"),
        ({"prefill": {}, "decode": {"args": {"quantization": "fp8"}}}, UsageError, "both sides need it"),
        ({"prefill": {}, "decode": {"args": {"allow_auto_truncate": True}}}, UsageError, "cuts prompts silently"),
        ({"prefill": {"args": {"disaggregation_mode": "decode"}}, "decode": {}}, UsageError, "Take it out of args"),
        ({"slurm": {}, "nodes": 2, "args": {"tp_size": 3}}, UsageError, "a multiple of 2"),
    ],
)
def test_a_shape_that_cannot_work_starts_nothing(project, launch, kind, message):
    with pytest.raises(kind, match=message):
        project.launch(**launch).run()
    assert not ServerFolder.launched()


def test_check_shows_every_process_of_prefill_and_decode(project):
    output = cli("check", project.launch(port=30000, args={"tp_size": 4}, prefill={}, decode={}).path)
    assert re.findall(r"Process:  (.*)", output) == [
        "router on this host; no GPU; ports 30000, 30001",
        "prefill on this host; GPUs 0, 1, 2, 3; ports 30002, 30003",
        "decode on this host; GPUs 4, 5, 6, 7; port 30004",
    ]
    assert "--prefill http://127.0.0.1:30002 30003 --decode http://127.0.0.1:30004" in output


@pytest.mark.parametrize(
    ("launch", "taken"),
    [({"replicas": 3}, ["3"]), ({"prefill": {}, "decode": {"replicas": 4}}, ["5"]), ({"replicas": "auto"}, [])],
)
def test_gpus_that_a_shape_leaves_idle_are_named_once(project, launch, taken):
    with closing(prepare(project.launch(**launch).recipe, dry=True).servers()) as servers:
        said = "\n".join(line.text for line in outlook_of(servers).lines)
    assert re.findall(r"servers? takes? (\d) of the 8", said) == taken


@pytest.mark.slow
def test_replicas_share_the_work_and_one_that_is_lost_for_good_stops_no_other(project):
    gate = project.folder / "gate"  # no reply comes until both replicas are in use
    gate.touch()
    project.launch({"delay": 0.3, "always": "gated", "gate_file": str(gate)}, replicas=2, max_restarts=0)
    project.prompts(questions(60)).set(generate={"concurrency": 2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: running.done() or len(project.storage.list("work/sessions")) == 2, 120)
        gate.unlink()
        wait_for(lambda: running.done() or len(project.ledger()) > 20, 120)
        os.kill(states()[0].server.pid, signal.SIGKILL)
        running.result()
    project.assert_matches(project.ledger(), 60)
    assert len(project.starts()) == len(project.manifest.servers) == 2
    assert sorted(state.command.gpus for state in states()) == [["GPU-0"], ["GPU-1"]]
    assert_nothing_is_left()


@pytest.mark.slow
def test_prefill_and_decode_restart_together_and_leave_no_port(project):
    project.launch({"delay": 0.3}, prefill={}, decode={}).prompts(questions(20)).set(generate={"concurrency": 2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: running.done() or project.ledger(), 120)
        (prefill,) = (state for state in states() if state.command.role == "prefill")
        os.kill(prefill.server.pid, signal.SIGKILL)
        running.result()
    project.assert_matches(project.ledger(), 20)
    assert len(project.starts()) == 4 and len(states()) == 3
    checks = {check.name: check.status for check in project.manifest.servers[0].preflight}
    assert checks["prefill tokenizer"] == checks["decode rendering"] == checks["tool parser"] == "passed"
    assert_nothing_is_left()


def test_a_stranger_on_any_of_their_ports_is_named_before_anything_starts(project):
    port = free_ports("127.0.0.1", 5)
    with socket.create_server(("127.0.0.1", port + 3)), pytest.raises(FatalError, match=f"Port {port + 3} .* is taken"):
        project.launch(port=port, prefill={}, decode={}).run()
    assert not ServerFolder.launched()


def test_a_side_that_dies_at_its_start_ends_the_others(project):
    with pytest.raises(TracemillError, match=r"SGLang \((prefill|decode)\) exited.*out of memory"):
        project.launch({"die": "CUDA out of memory"}, prefill={}, decode={}).run()
    assert_nothing_is_left()
