import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.hosts import Hosts
from tests.support.project import Project
from tests.support.slurm import Slurm


@pytest.fixture(scope="module")
def all_hosts(new_home):
    # Short, since the paths of sockets lie below it.
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder), new_home() / "runtimes") as hosts:
        yield hosts


@pytest.fixture
def hosts(all_hosts):
    yield all_hosts
    all_hosts.reset()


@pytest.fixture(scope="module")
def cluster(all_hosts):
    return Slurm(all_hosts)


@pytest.fixture
def slurm(cluster, hosts):
    yield cluster
    cluster.clear()


@pytest.fixture
def remote(tmp_path, model, hosts):
    """A project that launches the scripted server over SSH, with an agent that runs in a bare Python."""

    def make(ssh=("gpu1",), script=None, folder=None, **launch):
        project = Project(tmp_path, folder or model("qwen3"))
        project.launch(script, **{"ssh": list(ssh), "ssh_config": str(hosts.config), **launch})
        for name in ("login", "gpu1", "gpu2"):
            (hosts.folder / name / ".bashrc").write_text(
                f"echo Welcome; printf 'no line end'; export TRACEMILL_SGLANG_PYTHON={sys.executable}\n"
            )
        return project.set(server={"launch": {"python": launch.get("python")}})

    return make
