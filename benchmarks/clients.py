"""tracemill and its peers, each run on a file of prompts against one server."""

import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks.harness import ROOT, TRACEMILL, Server, Usage, run_client
from benchmarks.load import write_recipe
from tracemill.servers.launch.runtime import cpu

Client = Callable[[Path, Path, Server, int], Usage]


@cache
def peer_environment() -> dict[str, str]:
    """The peers are installed without their dependencies, over the CPU runtime's torch and transformers."""
    cpu.install()
    packages, pins = ROOT / ".tools/peers", ROOT / "benchmarks/requirements.txt"
    install = ["pip", "install", "-q", "--no-deps", "--compile-bytecode", "--target", str(packages), "-r", str(pins)]
    subprocess.run([sys.executable, "-m", "uv", "--no-config", *install, "-p", str(cpu.python())], check=True)
    path = f"{packages}:{cpu.ENVIRONMENT['PYTHONPATH']}"
    env = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    # Once unmeasured, so that no peer pays for compiling its imports.
    warm_up = "import speculators.cli, transformers.models.auto.tokenization_auto, datatrove.pipeline.inference"
    subprocess.run([cpu.python(), "-c", warm_up], env=env, check=True, capture_output=True)
    return env


def tracemill(prompts: Path, model: Path, server: Server, core: int) -> Usage:
    return run_client([TRACEMILL, "run", write_recipe(prompts, model, [server.url])], prompts.parent, core=core)


def speculators(prompts: Path, model: Path, server: Server, core: int) -> Usage:
    options = {
        "endpoint": f"{server.url}/v1/chat/completions",
        "model": model,
        "dataset": prompts,
        "outfile": "out.jsonl",
        "concurrency": 2 * server.slots,
        "max-tokens": 16384,
    }
    command = [cpu.python(), "-m", "speculators", "regenerate-responses", *(f"--{k}={v}" for k, v in options.items())]
    return run_client(command, prompts.parent, peer_environment() | {"HF_HOME": str(prompts.parent / "hf")}, core)


def datatrove(prompts: Path, model: Path, server: Server, core: int) -> Usage:
    script, concurrency = Path(__file__).with_name("run_datatrove.py"), max(500, 2 * server.slots)
    command = [cpu.python(), "-P", script, prompts, model, server.url, concurrency]
    return run_client(command, prompts.parent, peer_environment(), core)


CLIENTS: dict[str, Client] = {"tracemill": tracemill, "speculators": speculators, "datatrove": datatrove}
