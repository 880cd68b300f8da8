"""SGLang from an image, with scripted engines. test_real_containers.py has real ones."""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.images import contained
from tests.support.project import ROOT, Project, wait_for
from tracemill.errors import FatalError, Stopped, TracemillError, UsageError
from tracemill.launch.agent import control, engines, environment, images, mounts, processes
from tracemill.launch.agent.engines import Container
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.agent.images import Image, Pulled
from tracemill.launch.agent.survey import survey
from tracemill.launch.plan.runtime import choose_runtime
from tracemill.recipe.launch import Launch
from tracemill.steps.serve import start_server

NAME = "lmsysorg/sglang:v1"
NEVER = threading.Event()


class Engines:
    """A PATH with only the engines that a test installs."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        for name in ("bin", "images", "containers"):
            (folder / name).mkdir(parents=True)
        (folder / "bin/sh").symlink_to("/bin/sh")
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))

    def install(self, *names):
        if "pyxis" in names:
            self.enter_job()
            names = (*names, "srun", "enroot")
        for name in names:
            self._write(name, f"#!{sys.executable} -IS\n{(ROOT / 'tests/support/fake_engine.py').read_text()}")

    def enter_job(self):
        for name, value in {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "gpu1", "SLURM_NTASKS": "2"}.items():
            self._monkeypatch.setenv(name, value)

    def give_nvidia(self):
        self._write("nvidia-smi", "#!/bin/sh\necho 0, GPU-a, 4, 81559; echo 1, GPU-b, 4, 81559\n")

    def _write(self, name, text):
        (self.folder / "bin" / name).write_text(text)
        (self.folder / "bin" / name).chmod(0o755)

    def calls(self, word):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if word in call["argv"]]

    def containers(self):
        return [path.name for path in (self.folder / "containers").iterdir()]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Engines(tmp_path / "engines", monkeypatch)


def python_in(image, code):
    return environment.in_container(image, images.pull(image, NEVER), ["python3", "-c", code])


def command(engine, **image):
    mount = mounts.Mount(Path("/real"), Path("/model"), writable=False)
    pulled = Pulled(engine, "TARGET", "sha256:0")
    return Container("NAME", Image(NAME, **image), pulled, [mount], ["python3", "first.py"]).command()


@pytest.mark.parametrize("engine", images.ENGINES)
def test_a_command_gets_its_input_and_secrets_and_the_engine_sees_none(host, engine, monkeypatch):
    host.install(engine)
    for name, value in {"HF_TOKEN": "hf_hush", "AWS_SECRET_ACCESS_KEY": "aws", "CUDA_HOME": "/hosts"}.items():
        monkeypatch.setenv(name, value)
    interpreter = Interpreter("python3", {"https_proxy": "http://me:hush@proxy", "PATH": "/inside"}, Image(NAME))
    code = "import json, os, sys; print(json.dumps([sys.stdin.read(), dict(os.environ)])); sys.exit(3)"
    result = processes.run(python_in(interpreter.image, code), NEVER, env=interpreter.environment(), given="hush\n")
    given, env = json.loads(result.stdout)
    assert (result.returncode, given) == (3, "hush\n")
    assert (env["HF_TOKEN"], env["https_proxy"], env["OF_THE_IMAGE"]) == ("hf_hush", "http://me:hush@proxy", "1")
    assert env["PATH"].endswith("/inside") and not {"AWS_SECRET_ACCESS_KEY", "CUDA_HOME"} & set(env)
    (call,) = host.calls("-I")
    assert "hush" not in str(call["argv"]) and "me:hush" not in str(call["env"]) and not host.containers()
    for cache in (env["HF_HOME"], env["HOME"]):
        assert f"{cache}:{cache}:rw" in " ".join(call["argv"])
    if engine == "pyxis":
        assert not {"SLURM_NTASKS", "HF_TOKEN"} & set(call["env"])


@pytest.mark.parametrize(
    ("engine", "reference", "source"),
    [
        ("docker", NAME, f"docker.io/{NAME}"),
        ("podman", "registry.example:5000/sglang", "registry.example:5000/sglang"),
        ("apptainer", NAME, f"docker://docker.io/{NAME}"),
        ("pyxis", NAME, f"docker://{NAME}"),
        ("pyxis", "nvcr.io/nvidia/sglang:25.10-py3", "docker://nvcr.io#nvidia/sglang:25.10-py3"),
    ],
)
def test_an_image_is_pulled_once_and_has_a_digest(host, engine, reference, source):
    host.install(engine)
    pulled = images.pull(Image(reference), NEVER)
    assert images.pull(Image(reference), NEVER) == pulled
    assert [call["argv"][-1] for call in host.calls("import" if engine == "pyxis" else "pull")] == [source]
    of_file = hashlib.sha256(b"layers").hexdigest()
    assert (pulled.engine, pulled.digest) == (engine, f"sha256:{of_file if engine in images.SUFFIXES else '2' * 64}")


def test_a_pull_tells_its_progress_and_leaves_nothing_if_it_is_stopped_or_fails(host, own_home, monkeypatch, caplog):
    host.install("apptainer")
    monkeypatch.setattr(images, "_REPORT_SECONDS", 0)
    caplog.set_level(logging.INFO)
    (host.folder / "slow").touch()
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(images.pull, Image(NAME), stop)
        try:
            wait_for(lambda: "s: layer 1: Downloading" in caplog.text)
        finally:
            stop.set()
    assert isinstance(pulling.exception(), Stopped)
    (host.folder / "slow").unlink()
    with pytest.raises(TracemillError, match="apptainer cannot pull org/missing: manifest unknown"):
        images.pull(Image("org/missing"), NEVER)
    assert {path.suffix for path in (own_home / "images").iterdir()} == {".lock"}
    assert not [call for call in host.calls("pull") if Path(call["env"]["TMPDIR"], "layer").exists()]


def test_a_file_that_is_replaced_gets_another_digest(host, tmp_path):
    host.install("docker", "apptainer")
    file = tmp_path / "own.sif"
    with pytest.raises(FatalError, match="is not a file on this host"):
        images.pull(Image(str(file)), NEVER)
    for content in (b"one", b"another"):
        file.write_bytes(content)
        assert images.find(Image(str(file))).digest == f"sha256:{hashlib.sha256(content).hexdigest()}"


def test_the_engine_is_one_that_has_the_image_or_else_one_that_works(host):
    host.install("docker")
    (host.folder / "denied").touch()
    with pytest.raises(FatalError, match=r"docker does not answer \(permission denied.*podman is not on the PATH"):
        images.pull(Image(NAME), NEVER)
    host.install("podman")
    assert images.pull(Image(NAME), NEVER).engine == "podman"
    host.install("apptainer")
    assert images.pull(Image(NAME), NEVER).engine == "podman"
    assert images.pull(Image(NAME, engine="apptainer"), NEVER).engine == "apptainer"


def test_each_engine_is_given_nvidias_gpus_and_in_a_job_only_the_jobs(host):
    host.install("docker")
    host.give_nvidia()
    assert "--gpus=all" in command("docker") and "--device=nvidia.com/gpu=all" in command("podman")
    assert "--nv" in command("apptainer") and "--nv" not in command("apptainer", gpus=False)
    host.enter_job()
    assert '--gpus="device=GPU-a,GPU-b"' in command("docker")
    assert [word[-5:] for word in command("podman") if "nvidia.com" in word] == ["GPU-a", "GPU-b"]
    step = command("pyxis", engine_args=["--container-remap-root"])
    assert {"--jobid=7", "--nodelist=gpu1", "--overlap", "--container-image=TARGET"} < set(step)
    assert "--container-mounts=/real:/model:ro" in step
    assert step[-3:] == ["--container-remap-root", "python3", "first.py"]


def test_each_engine_is_given_amds_gpus_and_the_rdma_devices(host, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "_DEVICES", tmp_path)
    devices = [tmp_path / name for name in ("infiniband/uverbs0", "kfd", "dri/renderD128")]
    for device in devices:
        device.parent.mkdir(exist_ok=True)
        device.symlink_to(os.devnull)
    for engine in ("docker", "podman"):
        assert [word for word in command(engine) if "--device" in word] == [f"--device={path}" for path in devices]
    assert "--rocm" in command("apptainer")


def test_docker_runs_as_this_account_with_shared_memory_and_the_recipes_options_last(host):
    host.install("docker")
    words = command("docker")
    assert {f"--user={os.getuid()}:{os.getgid()}", "--userns=host"} < set(words)
    assert f"--shm-size={psutil.virtual_memory().total}" in words
    (host.folder / "rootless").touch()
    words = command("docker", engine_args=["--ipc=host"])
    assert words[-5:] == ["--user=0:0", "--ipc=host", "--entrypoint=python3", "TARGET", "first.py"]
    assert not [word for word in words if "shm-size" in word]


def test_a_model_of_links_is_mounted_with_what_they_lead_to_and_nothing_else(tmp_path):
    for name in ("repo/snapshots/1", "repo/blobs", "store", "draft"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("store/weights", "store/private", "repo/blobs/small"):
        (tmp_path / name).touch()
    (tmp_path / "repo/blobs/large").symlink_to("../../store/weights")
    (tmp_path / "repo/snapshots/1/config.json").symlink_to("../../blobs/small")
    (tmp_path / "repo/snapshots/1/model.safetensors").symlink_to("../../blobs/large")

    def mounted(arguments, env):
        return [str(mount).replace(f"{tmp_path}/", "") for mount in mounts.needed([], arguments, env)]

    model = ["--model-path", f"{tmp_path}/repo/snapshots/1", "--template", "/only/in/the/image", "/"]
    assert mounted(model, {}) == [
        "store/weights:repo/blobs/large:ro",
        "repo/blobs/small:repo/blobs/small:ro",
        "repo/snapshots/1:repo/snapshots/1:ro",
    ]
    assert mounted(model, {"HF_HUB_CACHE": f"{tmp_path}/repo"}) == ["repo:repo:rw", "store/weights:store/weights:ro"]
    for word in (f"lora={tmp_path}/draft", json.dumps({"path": f"{tmp_path}/draft"})):
        assert mounted([word], {}) == ["draft:draft:ro"]


def test_a_mount_that_is_missing_is_refused_before_the_pull(host):
    with pytest.raises(FatalError, match="/no/such does not exist on this host"):
        environment.make_ready(Interpreter("python3", {}, Image(NAME, mounts=["/no/such:ro"])), False, NEVER)


@pytest.mark.parametrize(
    ("launch", "problem"),
    [
        ({"image": "--privileged"}, "write an image's name"),
        ({"image": "docker://me:password@registry/sglang"}, "write an image's name"),
        ({"image": "/images/sglang.tar"}, "write an image's name"),
        ({"image": "a.sif", "engine": "docker"}, "docker can't run a .sif file"),
        ({"engine": "docker"}, "engine has no effect without image"),
        ({"image": NAME, "mounts": "data:/data"}, "with full paths"),
        ({"image": NAME, "engine_args": ["--env=HF_TOKEN=x"]}, "HF_TOKEN is a secret"),
    ],
)
def test_a_wrong_recipe_is_refused(tmp_path, launch, problem):
    with pytest.raises(UsageError, match=problem):
        assert Project(tmp_path, "org/model").set(server={"launch": launch}).recipe


def test_a_file_is_beside_the_recipe_and_two_images_are_two_servers(tmp_path):
    project = Project(tmp_path, "org/model").set(server={"launch": {"image": "own.sif"}})
    assert project.recipe.server.launch.image == str(tmp_path / "own.sif")
    here = survey()
    runtimes = [choose_runtime(Launch(image=image, python="python3"), here) for image in (NAME, f"{NAME}.1", None)]
    assert len({runtime.identity for runtime in runtimes}) == 3


def test_a_script_ends_with_its_container_when_the_agent_is_killed(host, own_home):
    host.install("docker")
    code = """
import threading
from tracemill.launch.agent import environment, images, processes
interpreter = environment.Interpreter("python3", {}, images.Image("org/image"))
pulled = images.pull(interpreter.image, threading.Event())
argv = ["python3", "-c", "import os, time; os.system('setsid sleep 600 &'); time.sleep(600)"]
command = environment.in_container(interpreter.image, pulled, argv)
processes.run(command, threading.Event(), env=interpreter.environment())
"""
    with subprocess.Popen([sys.executable, "-c", code]) as agent:
        try:
            (first,) = wait_for(lambda: contained(own_home))
            wait_for(lambda: "sleep" in [child.name() for child in first.children()])
            family = psutil.Process(agent.pid).children(recursive=True)
        finally:
            agent.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
    assert not host.containers()


def test_a_run_records_its_image_and_its_stop_removes_what_the_engine_has_left(host, tmp_path, model, own_home):
    host.install("docker")
    (host.folder / "forgets").touch()
    (host.folder / "containers/tracemill-0123abcd-1-1").touch()  # another account's
    project = Project(tmp_path, model("qwen3")).launch(image=NAME)
    project.run()
    project.assert_matches(project.ledger(), 5)
    assert project.manifest.servers[0].image == f"{NAME}@sha256:{'2' * 64}"
    assert host.containers() == ["tracemill-0123abcd-1-1"] and not contained(own_home)
    assert control.default_key() not in (host.folder / "calls").read_text()
    pid = project.starts()[0]["pid"]
    assert not processes.Process.of(pid).alive()
    wait_for(lambda: not psutil.pid_exists(pid))  # init may take a second to reap an orphan that has ended


@pytest.mark.slow
def test_a_frozen_container_is_ended_by_force(host, tmp_path, model, own_home):
    host.install("docker")
    project = Project(tmp_path, model("qwen3")).launch(image=NAME)
    start_server(project.planned())
    (first,) = contained(own_home)
    family = [first, *first.children(recursive=True)]
    first.suspend()
    (folder,) = ServerFolder.launched()
    os.kill(folder.state().supervisor.pid, signal.SIGKILL)
    control.end()
    assert not host.containers() and not any(each.is_running() and each.status() != "zombie" for each in family)
