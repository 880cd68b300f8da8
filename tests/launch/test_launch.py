"""The launcher and its supervisor, with real processes around the scripted server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

import tests.support.hub
from tests.support.hub import Hub
from tests.support.project import Project, cli, questions, wait_for
from tests.support.scripted import free_port
from tracemill import home
from tracemill.cli import server as server_commands
from tracemill.client.sessions import Sessions
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent import cpu, network
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.agent.machine import Machine
from tracemill.model.files import pointer_name
from tracemill.steps.generate import generate
from tracemill.steps.serve import start_server, stop_server


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model("qwen3")).launch()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def state():
    (folder,) = ServerFolder.launched()
    return folder.state()


def claims():
    (folder,) = ServerFolder.launched()
    return folder.claims.live()


def how_it_starts(project, **launch):
    """The server's command line and environment. It dies before it loads anything, which saves seconds."""
    with pytest.raises(TracemillError, match="seen enough"):
        project.launch({"die": "seen enough"}, **launch).run()
    (start,) = project.starts()
    return start


@pytest.fixture
def gate(tmp_path):
    """A file that holds the scripted server up until it is removed."""
    path = tmp_path / "gate"
    path.touch()
    return path


@contextmanager
def chunk_under_way(project, gate):
    """A chunk that has had one reply, and waits for the other until the block ends."""
    run = project.launch({"gate_file": str(gate)}).prompts(["At once", "Later [gated]"]).planned()
    with ThreadPoolExecutor() as pool:
        chunk = pool.submit(generate, run, 0)
        try:
            wait_for(lambda: chunk.done() or project.ledger(), 120)
            yield
        finally:
            gate.unlink()
        chunk.result()


def assert_nothing_is_left():
    for folder in ServerFolder.launched():
        last = folder.state()
        assert not last.running and not last.server.session()
        assert network.port_is_free("127.0.0.1", last.command.port)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Two GPUs, as far as nvidia-smi tells. Call it with the pid that holds the first."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\ncase "$1" in --query-gpu*) cat {tmp_path}/gpus;; *) cat {tmp_path}/apps;; esac\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    def held_by(pid):
        (tmp_path / "apps").write_text(f"GPU-a, {pid}\n" if pid else "")
        (tmp_path / "gpus").write_text(f"0, GPU-a, {70000 if pid else 4}, 81559\n1, GPU-b, 4, 81559\n")

    held_by(None)
    return held_by


def test_a_run_launches_with_the_familys_flags_and_stops_its_server(tmp_path, model, gpus, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not for the server")
    project = Project(tmp_path, model("kimi-k2.5")).launch(args={"--tp-size": 2})
    project.run()
    project.assert_matches(project.ledger(), 5)
    (start,) = project.starts()
    flags = " ".join(start["argv"])
    assert "--reasoning-parser kimi_k2 --tool-call-parser kimi_k2 --trust-remote-code --tp-size 2" in flags
    assert "--host 127.0.0.1" in flags and "--device" not in flags
    assert not {"TORCHDYNAMO_DISABLE", "AWS_SECRET_ACCESS_KEY"} & set(start["env"])
    assert_nothing_is_left()
    assert project.run().kind == "unchanged" and len(project.starts()) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"tp_sise": 2}, "no such flag. Did you mean tp_size"),
        ({"cuda_graph_max_bs": 8}, "It is now cuda_graph_max_bs_decode"),
        ({"allow_auto_trunc": True}, "no such flag"),
        ({"max_running_requests": "many"}, "invalid int value"),
        ({"allow_auto_truncate": True}, "cuts prompts silently"),
        ({"load_format": "dummy"}, "random weights"),
        ({"reasoning_parser": "kimi_k2"}, "the qwen3 family needs qwen3"),
        ({"reasoning_parser": None}, "the qwen3 family needs qwen3"),
        ({"port": 1}, "set server.launch.port"),
        ({"tp": 2, "tp_size": 4}, "tp_size and tp are the same flag"),
    ],
)
def test_wrong_flags_are_refused_before_anything_starts(project, args, message):
    project.content["server"]["launch"]["args"] = args
    with pytest.raises(UsageError, match=message):
        project.set().run()
    assert not project.starts()


def test_the_short_names_of_the_parallel_sizes_are_accepted(project, gpus):
    start = how_it_starts(project, args={"tp": 2, "dp": 1, "pp": 1, "ep": 2})
    assert "--tp-size 2 --dp-size 1 --pp-size 1 --ep-size 2" in " ".join(start["argv"])
    assert state().command.gpus == ["GPU-a", "GPU-b"]


@pytest.mark.parametrize("named", ["by its path", "by a bare name", "by a link to it"])
def test_the_server_finds_its_own_environments_programs_first(project, tmp_path, monkeypatch, named):
    venv = Path(sys.executable).parent
    conda, links = tmp_path / "conda/bin", tmp_path / "links"
    for folder in (conda, links):
        folder.mkdir(parents=True)
    (conda / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (conda / "python").chmod(0o755)
    (links / "sglang-python").symlink_to(conda / "python")
    monkeypatch.setenv("PATH", f"{links}:{os.defpath}")
    python, expected = {
        "by its path": (sys.executable, venv),  # itself a link, out of the venv
        "by a bare name": ("sglang-python", conda),
        "by a link to it": (str(links / "sglang-python"), conda),
    }[named]
    assert how_it_starts(project, python=python)["PATH"] == f"{expected}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("launch", "hang_timeout", "warm_up", "watchdog"),
    [
        ({}, 300, "3600", "3600"),
        ({"ready_timeout": 900}, 1000, "900", "2000"),
        ({"args": {"watchdog_timeout": 7}, "env": {"SGLANG_WARMUP_TIMEOUT": "8"}}, 300, "8", "7"),
    ],
)
def test_sglangs_own_time_limits_follow_the_recipes(project, launch, hang_timeout, warm_up, watchdog):
    start = how_it_starts(project.set(server={"hang_timeout": hang_timeout}), **launch)
    assert start["SGLANG_WARMUP_TIMEOUT"] == warm_up and f"--watchdog-timeout {watchdog} " in " ".join(start["argv"])


@pytest.fixture
def large_on_a_cpu(tmp_path, model, monkeypatch):
    folder = shutil.copytree(model("qwen3"), tmp_path / "large")
    os.truncate(folder / "model.safetensors", 2 * 10**9)
    monkeypatch.setattr("tracemill.launch.agent.survey.this_machine", lambda: Machine(64 * 10**9, 6, False))
    yield Project(tmp_path, folder).launch(device="cpu")
    shutil.rmtree(folder)


def test_a_cpu_server_starts_as_the_log_says(large_on_a_cpu, caplog):
    caplog.set_level("INFO", "tracemill")
    start = how_it_starts(large_on_a_cpu)
    assert "float32, because this processor has no bfloat16 instructions. Threads: 6" in caplog.text
    assert "--dtype float32 --max-total-tokens 32768 --context-length 16384" in " ".join(start["argv"])
    assert start["OMP_NUM_THREADS"] == "6"


def test_a_taken_port_fails_before_the_download_and_names_its_holder_which_lives_on(project, monkeypatch):
    monkeypatch.setattr("tracemill.launch.launcher.Launcher._prepare", lambda *_: pytest.fail("it went on"))
    port = free_port()
    code = f"import socket, sys; s = socket.create_server(('127.0.0.1', {port})); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code, "--api-key", "hush"], stdin=subprocess.PIPE) as holder:
        wait_for(lambda: network.listeners(port))
        named = rf"Port {port} .* pid {holder.pid} \(.*create_server.* --api-key \*\*\*\)"
        with pytest.raises(FatalError, match=named):
            start_server(project.launch(port=port).planned())
        assert not project.starts() and holder.poll() is None


def test_a_port_taken_while_the_weights_load_does_not_pass_for_our_server(project):
    port = free_port()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.launch({"load_seconds": 600}, port=port).run)
        wait_for(lambda: running.done() or project.starts(), 120)
        with socket.create_server(("127.0.0.1", port)), pytest.raises(TracemillError, match=f"pid {os.getpid()}"):
            running.result()


@pytest.mark.parametrize(
    ("last_words", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory", "Likely cause: out of memory"),
        ("ModuleNotFoundError: No module named 'flashinfer'", "Likely cause: a package is missing"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "Likely cause: .* lacks ninja"),
        ("RuntimeError: Cannot find any model weights", "Likely cause: a bad path"),
    ],
)
def test_a_death_during_start_fails_at_once_with_the_log_and_the_cause(project, last_words, cause):
    with pytest.raises(TracemillError, match=cause) as caught:
        project.launch({"die": last_words}).run()
    assert last_words in str(caught.value) and len(project.starts()) == 1
    assert_nothing_is_left()


def test_the_wait_for_a_server_shows_its_stage(project, caplog):
    caplog.set_level("INFO")
    (loading := project.folder / "loading").touch()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.launch({"loading_file": str(loading)}).run)
        try:
            wait_for(lambda: "Waiting for SGLang: loading weights" in caplog.text, 120)
        finally:
            loading.unlink()
        running.result()
    assert "server_args" not in caplog.text and caplog.messages.count("Waiting for SGLang: loading weights") == 1


def test_a_server_that_is_never_ready_is_stopped(project):
    with pytest.raises(TracemillError, match="ready_timeout"):
        project.launch({"load_seconds": 600}, ready_timeout=1).run()
    assert_nothing_is_left()


def test_an_environment_without_sglang(project):
    with pytest.raises(FatalError, match=r"(?s)cannot import SGLang.*server\.launch\.python"):
        project.launch(env={"PYTHONPATH": ""}).run()


@pytest.mark.parametrize("trouble", ["crash", slow("hang"), slow("supervisor killed")])
def test_the_chunk_goes_on_after(project, trouble):
    hang = project.folder / "hang"
    project.launch({"delay": 0.2, "hang_file": str(hang)}, max_restarts=1).prompts(questions(30))
    project.set(generate={"concurrency": 2})
    if trouble == "hang":
        project.set(server={"hang_timeout": 3})

    def has_progressed(replies_before):
        if len(project.ledger()) <= replies_before + 3:
            return False
        (folder,) = ServerFolder.launched()
        return folder.progress.exists() and folder.progress.stat().st_mtime > state().began

    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        for start in (1, 2):  # more often than max_restarts: progress in between resets the count
            wait_for(lambda start=start: len(project.starts()) == start, 120)
            wait_for(partial(has_progressed, len(project.ledger())), 120)
            if trouble == "hang":
                hang.touch()
            elif trouble == "crash":
                os.kill(state().server.pid, signal.SIGKILL)
            else:
                os.kill(state().supervisor.pid, signal.SIGKILL)
        running.result()
    project.assert_matches(project.ledger(), 30)
    assert len(project.starts()) == 3 and len(project.manifest.servers) == 3
    assert_nothing_is_left()


@pytest.mark.slow
def test_restarts_without_progress_are_bounded(project):
    project.launch({"always": "crash"}, max_restarts=1).set(server={"hang_timeout": 1})
    with pytest.raises(TracemillError, match="after 1 restart without progress"):
        project.run()
    assert len(project.starts()) == 2
    assert_nothing_is_left()


def test_a_lost_teardown_leaks_nothing_past_the_idle_timeout(project, gate):
    # As after "clear only failed": no setup, and no teardown.
    with chunk_under_way(project.set(server={"idle_timeout": 1}), gate):
        time.sleep(1.5)  # a chunk that waits for a reply is not idle
        assert state().running
    assert len(project.starts()) == 1
    wait_for(lambda: not state().running)
    assert_nothing_is_left()


@pytest.mark.slow
def test_a_server_that_ignores_sigterm_is_killed(project):
    project.launch({"ignore_sigterm": True}).run()
    assert_nothing_is_left()


def test_a_teardown_leaves_a_server_that_another_run_uses(project, model):
    other = Project(project.folder, model("qwen3"), "other").launch()
    ours, theirs = project.planned(), other.planned()
    start_server(ours)
    start_server(theirs)
    stop_server(project.recipe.uri)
    generate(theirs, 0)
    assert len(project.starts()) == 1
    stop_server(other.recipe.uri)
    assert_nothing_is_left()


@pytest.mark.parametrize("when", ["the weights load", slow("preflight runs")])
def test_another_run_of_the_same_recipe_ends_while(project, monkeypatch, gate, when):
    run = project.launch({"loading_file": str(gate)}).planned()
    open_session = Sessions.open

    def after_a_teardown(*arguments, **options):
        stop_server(project.recipe.uri)
        return open_session(*arguments, **options)

    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        if when == "preflight runs":
            patch.setattr(Sessions, "open", after_a_teardown)
        setup = pool.submit(start_server, run)
        if when == "the weights load":
            wait_for(lambda: setup.done() or project.starts(), 120)
            stop_server(project.recipe.uri)
        gate.unlink()
        setup.result()
    assert state().running and [claim.owner for claim in claims()] == [project.recipe.uri]
    generate(run, 0)
    stop_server(project.recipe.uri)
    assert len(project.starts()) == 1
    assert_nothing_is_left()


def test_neither_a_teardown_nor_a_plain_stop_takes_the_server_from_a_running_chunk(project, gate):
    with chunk_under_way(project, gate):
        stop_server(project.recipe.uri)
        with pytest.raises(FatalError, match=rf"in use by a task in pid {os.getpid()}\. Add --force"):
            server_commands.stop()
    assert len(project.starts()) == 1
    wait_for(lambda: not state().running)


@pytest.mark.slow
def test_recipes_that_want_the_same_gpu_take_turns(project, model, gpus, caplog):
    caplog.set_level("INFO", "tracemill")
    rival = Project(project.folder / "rival", model("glm-4.5")).launch()
    beside = Project(project.folder / "beside", model("glm-4.7")).launch(env={"CUDA_VISIBLE_DEVICES": "1"})
    start_server(project.planned())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rival.run)
        beside.run()
        wait_for(lambda: f"is in use by {project.recipe.uri}" in caplog.text)
        assert not rival.starts()
        stop_server(project.recipe.uri)
        assert waiting.result().kind == "published"


def test_a_job_on_the_gpu_is_named_and_waited_for(project, gpus, caplog):
    caplog.set_level("INFO", "tracemill")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job, ThreadPoolExecutor() as pool:
        gpus(job.pid)
        with pytest.raises(TracemillError, match=rf"GPU 0 has 70000 MiB held by pid {job.pid} \(cat\)"):
            project.launch(gpu_wait=1).run()
        caplog.clear()
        waiting = pool.submit(how_it_starts, project, gpu_wait=300)
        wait_for(lambda: waiting.done() or "Waiting for the GPUs" in caplog.text, 120)
        assert not project.starts()
        gpus(None)
        assert waiting.result() and job.poll() is None
    with pytest.raises(FatalError, match="need 8 GPUs, and 2 are visible"):
        project.launch(args={"tp_size": 8}).set(sampling={"seed": 1}).run()


@pytest.mark.slow
def test_the_server_commands_and_the_api_key(project, own_home, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "sk-hush-1234")
    output = cli("server", "start", project.path)
    assert f"served at {state().command.url}" in output and "canaries" in output
    assert "sk-hush" not in " ".join(psutil.Process(state().server.pid).cmdline())
    output += cli("run", project.path)
    assert len(project.starts()) == 1
    output += cli("server", "status") + cli("server", "logs", project.path)
    assert f"ready at {state().command.url}" in output and "api_key=***" in output
    output += cli("server", "stop")
    assert_nothing_is_left()
    assert "No server is running" in cli("server", "status")
    files = [path for root in (own_home, project.folder) for path in root.rglob("*") if path.is_file()]
    assert "sk-hush" not in output and not [path for path in files if b"sk-hush" in path.read_bytes()]
    assert json.loads(project.storage.get("latest.json"))["version"]


def test_the_cpu_runtime_on_an_unsupported_platform(project, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(FatalError, match=r"Linux arm64\..*server\.urls"):
        project.launch(device="cpu", python=None).set(server={"launch": {"python": None}}).run()


def test_a_gpu_host_gets_no_shims(project, gpus, monkeypatch):
    with_gpu = project.head()
    project.set(server={"launch": {"python": None, "env": None}})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", "")
    without, shims = project.head(), cpu.ENVIRONMENT.items() - os.environ.items()
    assert (with_gpu.runtime.on_cpu, without.runtime.on_cpu) == (False, True)
    assert shims and shims <= without.interpreter.environment().items()
    assert shims.isdisjoint(with_gpu.interpreter.environment().items())
    assert "device" in without.flags and "device" not in with_gpu.flags


def test_weights_in_model_path_are_held_to_those_the_run_began_with(project, model):
    copy = shutil.copytree(model("qwen3"), project.folder / "fast-disk")
    run = project.launch(model_path="fast-disk").planned()
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[::-1])
    with pytest.raises(FatalError, match="not those this run began with"):
        start_server(run)
    with pytest.raises(UsageError, match=r"model\.weights_id"):
        project.launch(model_path="only-on-gpu-hosts").planned()


@pytest.mark.slow
def test_hub_weights_are_downloaded_before_launch_after_a_disk_check(tmp_path, model, monkeypatch):
    hub, files = Hub(), {path.name: path.read_bytes() for path in model("qwen3").iterdir()}
    project = Project(tmp_path, "org/model").launch()
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub.push("org/model", files)
    cli("check", project.path, env=env)
    assert "model.safetensors" not in hub.downloads
    with monkeypatch.context() as huge:
        huge.setattr(
            tests.support.hub,
            "tree",
            lambda files, tree=tests.support.hub.tree: [e | {"size": 10**15} for e in tree(files)],
        )
        assert "needs 1000000.0 GB more" in cli("run", project.path, status=1, env=env) and not project.starts()
    assert "Downloading org/model" in cli("run", project.path, env=env)
    assert Path(project.starts()[0]["argv"][1], "model.safetensors").read_bytes() == files["model.safetensors"]
    hub.push("org/model", files | {"README.md": b"A new card"})
    assert "Nothing has changed" in cli("run", project.path, env=env)
    hub.shutdown()
    hub.server_close()
    assert "as it was when last seen" in cli("run", project.path, env=env)
    # Without the pointer, the cache may be half filled. It serves a run under way, but no new one.
    (home.folder("models") / pointer_name("org/model", commit := hub.heads["org/model"])).unlink()
    assert "Cannot fetch the model org/model" in cli("run", project.path, status=1, env=env)
    code = f"from tracemill.model.files import small_files; print(small_files('org/model', '{commit}'))"
    cached = subprocess.run([sys.executable, "-c", code], env=env, check=True, capture_output=True, text=True).stdout
    assert Path(cached.strip(), "config.json").read_bytes() == files["config.json"]


@pytest.mark.slow
def test_a_mirror_that_lists_no_subfolders_serves_a_model(tmp_path, model):
    hub, files = Hub(), {path.name: path.read_bytes() for path in model("qwen3").iterdir()}
    hub.deep_listings = False
    hub.push("org/mirrored", files | {"onnx/config.json": b"{}"})
    hub.push("org/empty", {"README.md": b"A card"})
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    project = Project(tmp_path, "org/mirrored").launch()
    cli("run", project.path, env=env)
    served = Path(project.starts()[0]["argv"][1])
    assert {path.name: path.read_bytes() for path in served.iterdir()} == files
    assert "no config or tokenizer" in cli("check", project.set(model={"path": "org/empty"}).path, status=2, env=env)
    hub.shutdown()
    hub.server_close()
