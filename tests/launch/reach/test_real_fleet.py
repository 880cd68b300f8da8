"""Real SGLang on other hosts. Whatever is killed, the published ids are those of transformers' own `generate`."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import images
from tests.support.hosts import run
from tests.support.project import ROOT, Project, wait_for
from tracemill.dataset.runs.progress import all_progress
from tracemill.launch.agent import cpu
from tracemill.launch.agent.environment import Interpreter
from tracemill.model import files
from tracemill.steps.run import current_run

pytestmark = [pytest.mark.slow, pytest.mark.lengthy, pytest.mark.timeout(1200)]

PROMPTS, TOKENS = [f"Tell me about the number {n}." for n in range(6)], 400


@pytest.fixture(scope="module")
def tiny(all_hosts):
    """A Llama of two layers with random weights, whose heads divide by two, and SmolLM2's tokenizer."""
    cpu.install(disaggregated=True)
    source, folder = files.resolve("HuggingFaceTB/SmolLM2-135M-Instruct", None).folder, all_hosts.folder / "tiny"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"torch_dtype": "float32", "tie_word_embeddings": False}
    config |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4, "num_key_value_heads": 2}))
    layer = {f"self_attn.{name}_proj": (64 if name in "kv" else 128, 128) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], 128)) | {"model.norm": (128,)}
    chance = np.random.default_rng(0)
    drawn = {name: chance.normal(len(shape) == 1, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(
        {f"{name}.weight": values for name, values in drawn.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


@pytest.fixture
def disturbed(tiny, hosts, tmp_path):
    """Runs a launch, with each trouble in the middle of some replies. Returns the manifest."""

    def run(troubles, **launch):
        project = Project(tmp_path, tiny).prompts(PROMPTS)
        project.set(
            server={"launch": {"device": "cpu", "ssh_config": str(hosts.config), **launch}, "hang_timeout": 60},
            sampling={"temperature": 0, "max_new_tokens": TOKENS},
            generate={"concurrency": 1},
            validate={"max_truncated": 1, "checks": dict.fromkeys(("truncated", "repetition", "stray_marker"), "keep")},
        )

        def arrived():
            current = current_run(project.storage, None)
            return sum(progress.tokens for progress in all_progress(current.folder)) if current else 0

        with ThreadPoolExecutor() as pool:
            running, before = pool.submit(project.run), 0
            for trouble in troubles:
                wait_for(lambda before=before: running.done() or arrived() > before, 400)
                assert not running.done(), running.result()
                trouble()
                time.sleep(5)  # for the count to settle
                before = arrived()
            running.result()
        rows = project.rows() + project.rows("quarantine/")
        reference = subprocess.run(
            [cpu.python(), ROOT / "tests/e2e/reference.py", tiny, str(TOKENS)],
            input=json.dumps([row["input_ids"][: row["prompt_tokens"]] for row in rows]),
            env=Interpreter(str(cpu.python()), cpu.ENVIRONMENT).environment(),
            capture_output=True,
            text=True,
            check=True,
        )
        assert len(rows) == len(PROMPTS)
        assert [row["input_ids"] for row in rows] == json.loads(reference.stdout.splitlines()[-1])
        assert project.manifest.replay.status == "agrees"
        hosts.assert_nothing_is_left(seconds=40)
        return project.manifest

    return run


@pytest.fixture(scope="module")
def sglang_root():
    """A folder with the CPU runtime's Python and libraries, an image's variables, and the mount of its packages."""
    cpu.install()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        packages = cpu.python().parents[1] / f"lib/python3.{sys.version_info[1]}/site-packages"
        python = images.python_root(root, programs=["lscpu", "uname"], packages=packages)
        site = images.add_environment(root, python)
        shutil.copytree(cpu.ENVIRONMENT["PYTHONPATH"], root / "opt/shim")
        yield root, {"PATH": "/opt/sglang/bin:/usr/bin:/bin", "PYTHONPATH": "/opt/shim"}, [f"{packages}:{site}:ro"]


@pytest.fixture(scope="module")
def podman(sglang_root):
    root, env, _ = sglang_root
    with images.podman_with(root, root.parent / "podman", env) as program:
        yield program


@pytest.fixture(scope="module")
def apptainer(sglang_root):
    root, env, _ = sglang_root
    return images.apptainer_with(root, root.parent / "apptainer", env)


def test_two_nodes_through_a_cut_link_and_the_loss_of_a_rank(disturbed, hosts):
    def cut_the_link():
        hosts.set_link("gpu1", "down")
        time.sleep(25)
        hosts.set_link("gpu1", "up")

    troubles = [cut_the_link, lambda: hosts.kill("gpu2", "launch_server")]
    manifest = disturbed(troubles, ssh=["gpu1", "gpu2"], nodes=2, args={"tp_size": 2})
    assert len(manifest.servers) >= 2 and manifest.servers[0].server.flags["tp_size"] == 2


def test_prefill_and_decode_through_the_loss_of_the_agent_and_of_the_prefill_side(disturbed, hosts, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "sk-hush-1234")

    def kill_prefill():
        assert not [command for _, command in hosts.processes("gpu1") if "sk-hush" in command]
        hosts.kill("gpu1", "base64")
        hosts.kill("gpu1", "launch_server", "mode prefill")

    manifest = disturbed([kill_prefill], ssh=["gpu1"], prefill={}, decode={})
    checks = {check.name: check.status for check in manifest.servers[0].preflight}
    assert len(manifest.servers) == 2 and not manifest.servers[0].ignores_interval
    assert [checks[f"{side} {name}"] for side in ("prefill", "decode") for name in ("flags", "tokenizer")] == [
        "passed"
    ] * 4


def test_a_slurm_job_that_is_cancelled(disturbed, slurm):
    manifest = disturbed([lambda: slurm("scancel", *slurm.jobs())], ssh=["login"], slurm={"cpus": 2})
    assert len(manifest.servers) == 2 and not slurm.jobs()


def test_podman_over_ssh_through_the_loss_of_the_container(disturbed, hosts, podman, sglang_root, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "sk-hush-1234")
    hosts.give_program(podman)

    def kill_the_container():
        (container,) = run(podman, "ps", "-q").split()
        assert "sk-hush" not in str(hosts.processes("gpu1")) + run(podman, "inspect", container)
        run(podman, "kill", container)

    manifest = disturbed([kill_the_container], ssh=["gpu1"], image=images.NAME, mounts=sglang_root[2])
    digest = run(podman, "image", "inspect", "--format={{.Digest}}", images.NAME).strip()
    assert [session.image for session in manifest.servers] == [f"{images.NAME}@{digest}"] * 2
    assert not run(podman, "ps", "-aq")


@pytest.mark.parametrize("where", ["ssh", "slurm"])
def test_apptainer_through_the_loss_of_the_container(disturbed, hosts, apptainer, sglang_root, where, request):
    program, file = apptainer
    hosts.give_program(program)
    launch = {"ssh": ["gpu1"]}
    if where == "slurm":
        request.getfixturevalue("slurm")
        launch = {"ssh": ["login"], "slurm": {"cpus": 2}}

    def kill_the_container():
        (first,) = images.contained(hosts.folder)
        first.kill()

    manifest = disturbed([kill_the_container], image=str(file), mounts=sglang_root[2], **launch)
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    assert [session.image for session in manifest.servers] == [f"{file}@sha256:{digest}"] * 2
