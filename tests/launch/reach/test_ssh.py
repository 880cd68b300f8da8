"""Launching over OpenSSH, through a jump host, on hosts that have nothing of tracemill's."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.drafters import scripted_drafter
from tests.support.project import TRACEMILL, cli, not_in_ci, questions, wait_for
from tests.support.stored import holders
from tracemill.dataset.sessions import read_session
from tracemill.errors import FatalError, TracemillError
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.run import Run
from tracemill.steps.serve import start_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]


def test_a_run_on_weights_that_only_the_host_has(remote, hosts, model, monkeypatch, own_home, new_home):
    awkward = "it's $(touch owned) `touch owned`; a b"
    shutil.copytree(model("kimi-k2.5"), hosts.folder / "only-there" / awkward)
    monkeypatch.setenv("SGLANG_API_KEY", "sk-hush-1234")
    project = remote(folder=hosts.shared / awkward, args={"quantization": awkward})
    assert not list(hosts.shared.iterdir())
    run = project.planned()
    start_server(run)
    assert not [command for _, command in hosts.processes("gpu1") if "sk-hush" in command]
    assert "0.0.0.0:3" not in subprocess.check_output([*hosts.inside("gpu1"), "ss", "-Hltn"], text=True)

    # Another worker generates and stops the server. A third publishes, though the host is gone by then.
    monkeypatch.setenv("TRACEMILL_HOME", str(new_home()))
    other = Run.open(run.ref, run.connections).reveal(run.secrets)
    generate(other, 0)
    other.release_servers()
    hosts.assert_nothing_is_left()
    hosts.stop_sshd("gpu1")
    monkeypatch.setenv("TRACEMILL_HOME", str(new_home()))
    conclude(Run.open(run.ref, run.connections))

    project.assert_matches(project.ledger(), 5)
    (start,) = project.starts()
    assert awkward in start["argv"] and start["HOST_NAME"] == "gpu1" and not list(hosts.folder.rglob("owned"))
    assert read_session(project.storage, project.manifest.servers[0].id).url.startswith("http://gpu1:")
    assert not [key for key in holders(project.storage, "gpu1") if not key.startswith("work/")]
    files = [path for root in (own_home, hosts.folder / "home/hosts", project.folder) for path in root.rglob("*")]
    assert not [path for path in files if path.is_file() and b"sk-hush" in path.read_bytes()]
    # The same files on the worker itself are the same model.
    launch = {"ssh": None, "ssh_config": None}
    assert (
        project.set(model={"path": str(model("kimi-k2.5"))}, server={"launch": launch}).planned().folder.plan().chunks
        == []
    )


def test_the_server_commands(remote, hosts):
    project = remote()
    assert "is served at http://gpu1:" in cli("server", "start", project.path)
    assert "Process:  server on gpu1" in cli("check", project.path)
    project.run()
    assert len(project.starts()) == 1
    assert "on gpu1: ready at" in cli("server", "status")
    assert "server_args=" in cli("server", "logs", project.path)
    assert "gpu1: Stopped" in cli("server", "stop")
    hosts.assert_nothing_is_left()
    assert "No server is running" in cli("server", "status", project.path)


def test_other_accounts_on_the_host_can_use_neither_the_server_nor_the_home(remote, hosts):
    (home := hosts.folder / "home").chmod(0o755)  # as an earlier release has left it
    project = remote()
    port = re.search(r"served at http://gpu1:(\d+)", cli("server", "start", project.path))[1]
    assert home.stat().st_mode & 0o777 == 0o700

    def status_with(key):
        code = "import sys, http.client as h; c = h.HTTPConnection('127.0.0.1', int(sys.argv[1])); "
        code += "c.request('GET', '/v1/models', headers={'Authorization': input()}); print(c.getresponse().status)"
        command = [*hosts.inside("gpu1"), sys.executable, "-c", code, port]
        return int(subprocess.check_output(command, input=f"Bearer {key}", text=True))

    key = cli("server", "key", project.path).strip()
    assert (status_with("none"), status_with(key)) == (401, 200)
    assert not [command for _, command in hosts.processes("gpu1") if key in command]


def test_a_worker_with_over_2000_open_files_runs_through_its_tunnel(remote):
    project, limits = remote(), resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(2100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        project.run()
    project.assert_matches(project.ledger(), 5)


def test_a_host_that_is_gone_for_good_can_be_forgotten(remote, hosts):
    project = remote()
    cli("server", "start", project.path)
    hosts.stop_sshd("gpu1")
    for command in ("stop", "status"):
        assert "`tracemill server stop --force` forgets it" in cli("server", command, status=1)
    assert "now forgotten" in cli("server", "stop", "--force", status=1)
    assert "No server is running" in cli("server", "status")
    hosts.start_sshd("gpu1")
    assert "gpu1: Stopped" in cli("server", "stop", project.path)


@pytest.mark.parametrize(
    ("config", "launch", "message"),
    [
        ("Port 2222", {}, r"Cannot reach gpu1 \(.*Connection refused.*`ssh -F .* gpu1` works"),
        ("UserKnownHostsFile /dev/null", {}, r"host key of gpu1.* is not known.*run `ssh -F .* gpu1` once"),
        ("UserKnownHostsFile {folder}/wrong_hosts", {}, "host key of gpu1 is not the one on record"),
        ("User nobody-at-all", {}, r"gpu1 refuses the login \(.*Permission denied.*ssh-copy-id"),
        ("Nonsense yes", {}, "ssh can't use its config"),
        ("", {"python": "/no/such/python"}, r"gpu1: No SGLang was found.*server\.launch\.python"),
        ("", {"env": {"PYTHONPATH": ""}}, r"(?s)gpu1: .* cannot import SGLang.*Install SGLang there"),
        ("", {"args": {"tp_sise": 2}}, "gpu1: .*no such flag. Did you mean tp_size"),
        ("", {"port": 22}, r"gpu1: Port 22 on 127.0.0.1 is taken by pid \d+ \(sshd"),
        ("", {"model_path": "/not/there"}, "gpu1: The model folder /not/there does not exist there"),
    ],
)
def test_what_keeps_a_launch_from_starting_is_named_at_once(remote, hosts, tmp_path, config, launch, message):
    (hosts.folder / "wrong_hosts").write_text(f"* {(hosts.folder / 'other_key.pub').read_text()}")
    (own := tmp_path / "config").write_text(
        f"Host gpu1\n{config.format(folder=hosts.folder)}\n{hosts.config.read_text()}"
    )
    project = remote(ssh_config=str(own), **launch)
    with pytest.raises(TracemillError, match=message):
        project.run()
    assert not project.starts()
    hosts.assert_nothing_is_left()


def test_an_sshd_that_forwards_no_ports(remote, hosts):
    hosts.start_sshd("gpu1", "-oAllowTcpForwarding=no")
    with pytest.raises(FatalError, match="Set AllowTcpForwarding"):
        remote().run()
    hosts.assert_nothing_is_left()


def test_an_airflow_connection_supplies_the_fields(remote, hosts, tmp_path, monkeypatch):
    fields, config = hosts.connection("gpu2", tmp_path)
    monkeypatch.setenv("AIRFLOW_CONN_BOX", json.dumps(fields))
    project = remote([{"connection": "box"}], ssh_config=config)
    assert "hush" not in cli("run", project.path)
    assert [start["HOST_NAME"] for start in project.starts()] == ["gpu2"]
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize(
    "trouble", ["link cut", not_in_ci("agent killed"), not_in_ci("supervisor killed"), not_in_ci("server killed")]
)
def test_long_replies_go_on_after(remote, hosts, trouble, caplog):
    project = remote(script={"seconds_per_token": 0.01, "always": "long"}).prompts(questions(6))
    project.set(server={"hang_timeout": 4}, generate={"concurrency": 3})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: running.done() or (project.ledger() and project.storage.list("work/unfinished")), 90)
        if trouble == "link cut":
            hosts.set_link("gpu1", "down")
            wait_for(lambda: "Waiting for a server" in caplog.text, 60)
            hosts.set_link("gpu1", "up")
        else:
            words = {"agent": "base64", "supervisor": "agent.supervisor", "server": "launch_server"}
            hosts.kill("gpu1", words[trouble.split()[0]])
        running.result()
    assert len(project.starts()) == (1 if trouble in ("link cut", "agent killed") else 2)
    project.assert_matches(project.ledger(), 6)
    hosts.assert_nothing_is_left(seconds=40)


def test_a_host_whose_worker_never_comes_back_frees_its_gpus(remote, hosts):
    project = remote(script={"delay": 600}).set(server={"idle_timeout": 3})
    with subprocess.Popen([TRACEMILL, "run", project.path]) as client:
        wait_for(lambda: project.storage.list("work/sessions"), 90)
        time.sleep(6)
        assert hosts.ports("gpu1")  # it is not idle while a chunk waits for it
        hosts.set_link("gpu1", "down")
        client.kill()
    wait_for(lambda: not hosts.ports("gpu1"), 60)


def test_work_begins_on_the_first_host_and_another_joins(remote, hosts, caplog):
    hosts.stop_sshd("gpu2")
    gate = hosts.folder / "gate"
    gate.touch()
    project = remote(["gpu2", "gpu1"], {"gate_file": str(gate), "always": "gated"}).prompts(questions(8))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.set(generate={"concurrency": 2}, server={"hang_timeout": 600}).run)
        wait_for(lambda: running.done() or "Waiting for a server. Cannot reach gpu2" in caplog.text, 90)
        hosts.start_sshd("gpu2")
        wait_for(lambda: running.done() or len(project.storage.list("work/sessions")) == 2, 90)
        time.sleep(1)
        gate.unlink()
        running.result()
    project.assert_matches(project.ledger(), 8)
    sessions = [read_session(project.storage, session.id) for session in project.manifest.servers]
    assert sorted(session.url[:11] for session in sessions) == ["http://gpu1", "http://gpu2"]
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize("victim", [not_in_ci("gpu1"), "gpu2"])
def test_a_server_on_two_nodes_is_restarted_as_a_whole(remote, hosts, victim):
    for name in ("gpu1", "gpu2"):
        hosts.give_gpus(name, 2)
    project = remote(["gpu1", "gpu2"], {"delay": 0.5}, nodes=2, args={"tp_size": 4}).prompts(questions(20))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.set(generate={"concurrency": 2}).run)
        wait_for(lambda: running.done() or project.ledger(), 90)
        hosts.kill(victim, "launch_server")
        running.result()
    project.assert_matches(project.ledger(), 20)
    starts = [(start["HOST_NAME"], " ".join(start["argv"])) for start in project.starts()]
    assert sorted(name for name, _ in starts) == ["gpu1", "gpu1", "gpu2", "gpu2"]
    for name, flags in starts:
        assert f"--nnodes 2 --node-rank {int(name == 'gpu2')}" in flags and "--dist-init-addr 10.9.0.1:" in flags
    hosts.assert_nothing_is_left()


def test_a_rank_that_dies_at_its_start_is_named_and_takes_the_other_with_it(remote, hosts):
    project = remote(["gpu1", "gpu2"], nodes=2, args={"tp_size": 2})
    with (hosts.folder / "gpu2/.bashrc").open("a") as file:
        file.write("export DIE='CUDA out of memory'\n")
    with pytest.raises(
        TracemillError, match=r"before it was ready. gpu2: SGLang \(rank\).*Likely cause: out of memory"
    ):
        project.run()
    hosts.assert_nothing_is_left()


def test_a_signal_while_the_weights_load_stops_the_server_there(remote, hosts):
    project = remote(script={"load_seconds": 600})
    with subprocess.Popen([TRACEMILL, "run", project.path]) as client:
        wait_for(project.starts, 60)
        client.send_signal(signal.SIGTERM)
        assert client.wait(60) == 1
    hosts.assert_nothing_is_left()


def test_a_drafter_on_the_worker_is_copied_to_the_host_once(remote, hosts, model, tmp_path, caplog):
    original = scripted_drafter(tmp_path / "v1", model("qwen3"), megabytes=20)
    project = remote(drafter="./v1")
    caplog.set_level("INFO", "tracemill")
    project.run()
    project.prompts(questions(6)).run()
    project.assert_matches(project.ledger(), 6)
    assert len(project.starts()) == 2 and caplog.text.count("gpu1: Copying the drafter") == 1
    argv = project.starts()[0]["argv"]
    copy = argv[argv.index("--speculative-draft-model-path") + 1]
    assert copy != str(original)
    subprocess.run([*hosts.inside("gpu1"), "diff", "-r", original, copy], check=True)
