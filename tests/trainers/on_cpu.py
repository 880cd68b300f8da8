"""The real trainers, installed without their dependencies over the CPU runtime's torch."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.project import ROOT
from tracemill.launch.agent import cpu

HERE = Path(__file__).parent
FOR_A_CPU = "--draft-attn-impl sdpa --loss-implementation eager --hidden-states-dtype float32 --num-workers 0"


class Trainers:
    def __init__(self, folder):
        cpu.install()
        packages = ROOT / ".tools/trainers"
        install = ["pip", "install", "-q", "--no-deps", "--target", packages, "-r", HERE / "requirements.txt"]
        subprocess.run([sys.executable, "-m", "uv", "--no-config", *install, "-p", cpu.python()], check=True)
        self.folder = folder
        self._env = os.environ | {"PYTHONPATH": f"{packages}:{cpu.ENVIRONMENT['PYTHONPATH']}"}
        self._env |= {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "hf"), "TORCHDYNAMO_DISABLE": "1"}

    def python(self, *arguments):
        command = [cpu.python(), *arguments]
        result = subprocess.run(command, env=self._env, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def script(self, name, *arguments):
        """Runs a script of this folder, and returns the JSON that it prints last."""
        return json.loads(self.python(HERE / name, *arguments).splitlines()[-1])

    def prepare(self, script):
        """Runs the commands that `pull` has printed, but for the last, which it returns."""
        *preparation, training = map(shlex.split, script.splitlines())
        for command in preparation:
            if command[0] == "python":
                self.python(*command[1:])
            else:
                self.python("-m", *command, "--no-skip-token-freq")  # so that it counts a vocabulary of its own
        return training

    def train(self, pulled, schedule):
        """Runs all those commands. Returns the steps and the validation figures, untrained and after each epoch."""
        extraction = json.loads(pulled.server[pulled.server.index("--speculative-config") + 1])
        layers = extraction["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
        options = f"{FOR_A_CPU} --optimizer adamw --on-missing raise {schedule}".split()
        return self.script("train.py", json.dumps(layers), *self.prepare(pulled.script), *options)
