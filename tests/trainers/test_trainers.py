"""The exports, and the commands that `pull` prints, given to the real speculators and SpecForge."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT, questions
from tracemill import pull
from tracemill.errors import FatalError
from tracemill.servers.host import cpu

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture
def trainers(tmp_path):
    """Runs a command where the trainers are installed, without their dependencies, over the CPU runtime's torch."""
    try:
        cpu.install()
    except FatalError as error:
        pytest.skip(str(error))
    packages = ROOT / ".tools/trainers"
    install = ["pip", "install", "-q", "--no-deps", "--target", packages, "-r", HERE / "requirements.txt"]
    subprocess.run([sys.executable, "-m", "uv", "--no-config", *install, "-p", cpu.python()], check=True)
    env = os.environ | {"PYTHONPATH": f"{packages}:{cpu.ENVIRONMENT['PYTHONPATH']}", "HF_HUB_OFFLINE": "1"}
    env |= {"HF_HOME": str(tmp_path / "hf"), "PYTHONDONTWRITEBYTECODE": ""}

    def run(*arguments):
        result = subprocess.run([cpu.python(), *arguments], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("name", ["speculators", "specforge"])
def test_the_trainer_reads_the_same_ids_masks_and_vocabulary(project_for, trainers, tmp_path, name):
    project, _ = project_for("plain", thinks=False)
    merging = {"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]}
    project.prompts([*questions(20), merging, "Past SpecForge's default length: " + "z" * 2500])
    project.set(output={"exports": [name], "draft_vocab_size": 18}).run()
    *preparation, training = map(shlex.split, pull(project.recipe.uri, tmp_path / "in", name).script.splitlines())
    for command in preparation:
        trainers("-m", *command, "--no-skip-token-freq")  # so that it counts a vocabulary of its own
    loaded = json.loads(trainers(HERE / "load.py", *training).splitlines()[-1])

    assert sorted(loaded["rows"]) == sorted([row["input_ids"], row["loss_mask"]] for row in project.rows())
    vocabulary = json.loads(project.storage.get(f"versions/{project.manifest.version}/draft_vocab.json"))
    assert [offset + n for n, offset in enumerate(loaded["d2t"])] == vocabulary["ids"]
    assert loaded["t2d"] == [id_ in vocabulary["ids"] for id_ in range(project.manifest.model["vocab_size"])]
