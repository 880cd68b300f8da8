import json
import os
import shutil

import pytest

from tests.support.project import Project

SMOLLM3 = {"num_hidden_layers": 36, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Call it with a number of GPUs, or with the program's own lines."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.with_name("sleep").symlink_to(shutil.which("sleep"))  # which the scripted SGLang runs
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TRACEMILL_SGLANG_PYTHON", raising=False)

    def install(gpus, mib=81559, name="NVIDIA H100 80GB HBM3"):
        lines = gpus
        if not isinstance(gpus, str):
            named = "".join(f"echo {name}, {mib};" for _ in range(gpus))
            listed = "".join(f"echo {n}, {name.split()[1]}-{n}, 4, {mib};" for n in range(gpus))
            lines = f'case "$1" in --query-gpu=name*) {named} ;; *) {listed} ;; esac'
        program.write_text(f"#!/bin/sh\n{lines}\n")
        program.chmod(0o755)

    return install


@pytest.fixture
def sized(tmp_path, model):
    """A project whose model's file has this many GB, none of them on disk. It launches the scripted SGLang."""

    def make(gb, config=None, **launch):
        folder = shutil.copytree(model("qwen3"), tmp_path / "model", dirs_exist_ok=True)
        os.truncate(folder / "model.safetensors", int(gb * 1e9))
        content = json.loads((folder / "config.json").read_text()) | SMOLLM3 | {"torch_dtype": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(content | {"max_position_embeddings": 65536} | (config or {})))
        return Project(tmp_path, folder).launch(**launch)

    yield make
    shutil.rmtree(tmp_path / "model", ignore_errors=True)
