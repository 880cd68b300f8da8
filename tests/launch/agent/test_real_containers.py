"""The scripted server in real engines. Whatever is killed, no container is left."""

import os
import signal
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import images
from tests.support.drafters import scripted_drafter
from tests.support.hosts import run
from tests.support.hub import Hub
from tests.support.project import ROOT, Project, cli, not_in_ci, wait_for
from tracemill.errors import FatalError
from tracemill.launch.agent.folder import ServerFolder
from tracemill.steps.serve import start_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["podman", not_in_ci("docker"), not_in_ci("apptainer")])
def built(request):
    with tempfile.TemporaryDirectory() as name:  # short, since Podman limits the length of its paths
        folder, root = Path(name), Path(name, "root-folder")
        site = images.add_environment(root, images.python_root(root))
        env = {"PATH": "/opt/sglang/bin:/usr/bin:/bin"}
        mounts = [f"{sysconfig.get_path('purelib')}:{site}:ro", f"{ROOT}:ro"]
        if request.param == "apptainer":
            apptainer, file = images.apptainer_with(root, folder, env)
            yield SimpleNamespace(program=apptainer, image=str(file), mounts=mounts, listed=lambda: "")
            return
        with {"podman": images.podman_with, "docker": images.docker_with}[request.param](root, folder, env) as engine:
            yield SimpleNamespace(
                program=engine, image=images.NAME, mounts=mounts, listed=lambda: run(engine, "ps", "-aq")
            )


@pytest.fixture
def in_image(built, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{built.program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))

    def make(model):
        project = Project(tmp_path / "project", model)
        mounts = [*built.mounts, str(project.folder)]
        return project.launch(image=built.image, engine=built.program.name, python="python3", mounts=mounts)

    return make


def test_a_gated_model_is_fetched_and_served_with_its_drafter_from_inside(in_image, built, model, own_home, tmp_path):
    hub = Hub()
    hub.push("org/model", {path.name: path.read_bytes() for path in model("qwen3").iterdir()})
    hub.tokens["org/model"] = "hf_hush"
    drafter = scripted_drafter(tmp_path / "drafter", model("qwen3"))  # which the recipe doesn't mount
    project = in_image("org/model").set(server={"launch": {"drafter": str(drafter)}})
    cli("run", project.path, env=os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_hush"})
    hub.shutdown()
    project.assert_matches(project.ledger(), 5)
    assert project.starts()[0]["PATH"].startswith("/opt/sglang/bin")
    assert project.manifest.servers[0].image.startswith(f"{built.image}@sha256:")
    assert not built.listed() and not images.contained(own_home)
    assert list((tmp_path / "hf").rglob("model.safetensors")) and not list((tmp_path / "hf").rglob("*incomplete*"))


def test_an_image_without_the_python_is_refused_in_the_engines_words(in_image, built, model):
    project = in_image(model("qwen3")).set(server={"launch": {"python": "/opt/other/python"}})
    with pytest.raises(FatalError, match=r"(?s)cannot start /opt/other/python in .*no such file.*launch\.python"):
        project.run()
    assert not built.listed()


@pytest.mark.parametrize("with_the_engine", [False, True])
def test_the_container_ends_itself_when_its_supervisor_is_killed(in_image, built, model, own_home, with_the_engine):
    start_server(in_image(model("qwen3")).planned())
    (first,) = images.contained(own_home)
    family = [first, *first.children(recursive=True)]
    (folder,) = ServerFolder.launched()
    state = folder.state()
    doomed = [state.supervisor.pid]
    if with_the_engine:
        doomed += [state.server.pid, *(child.pid for child in psutil.Process(state.server.pid).children())]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none tidies up after another
        for pid in reversed(doomed):
            os.kill(pid, number)
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
    wait_for(lambda: not built.listed())
