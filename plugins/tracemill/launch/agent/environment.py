"""The Python that SGLang runs in, and the variables that it is given."""

from __future__ import annotations

import importlib.util
import json
import logging
import os
import shutil
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

from tracemill.errors import FatalError
from tracemill.launch.agent import cpu, images, mounts, processes
from tracemill.launch.agent.folder import servers_folder
from tracemill.launch.agent.images import Image, Pulled

log = logging.getLogger(__name__)

INSIDE = "TRACEMILL_INSIDE"  # the variable in which a wrapper is given those of its container
_PACKAGES = Path(__file__).parents[3]
# The server may run a model's own code, and needs none of Airflow's or storage's secrets.
_WITHHELD = ("AIRFLOW", "_AIRFLOW", "AWS_", "PYTHONDONTWRITEBYTECODE")  # with the last, each start compiles anew


@dataclass(frozen=True)
class Interpreter:
    python: str
    env: dict[str, str]  # over the host's own
    image: Image | None = None  # that the Python is in

    def environment(self) -> dict[str, str]:
        # Logprobs before temperature is applied, which is what the replay proof can reproduce.
        ours = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        if self.image:  # the recipe's PATH, say, is not for the engine
            return inherited() | {INSIDE: json.dumps(ours | self.env)}
        environment = inherited() | ours | self.env
        return environment | {"PATH": _with_own_programs(self.python, environment.get("PATH", os.defpath))}

    def script(self, name: str) -> list[str]:
        """The command that runs one of the agent's scripts in this Python."""
        argv = [self.python, str(Path(__file__).with_name("scripts") / name)]
        return in_container(self.image, images.find(self.image), argv) if self.image else argv


def in_container(image: Image, pulled: Pulled, argv: list[str], folder: Path | None = None) -> list[str]:
    """The command that runs a Python command in an image, for as long as this process lives.

    The container can read each path among the arguments, those added later too, and can write to `folder`.
    """
    given = {"image": asdict(image), "pulled": asdict(pulled), "folder": folder and str(folder), "parent": os.getpid()}
    return own_command("containers", json.dumps(given), *argv)


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}


def own_command(module: str, *arguments: str) -> list[str]:
    """Runs the `main` of one of the agent's modules, whether tracemill is installed here or only copied."""
    code = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {__package__}.{module} import main; main()"
    return [sys.executable, "-I", "-c", code, str(_PACKAGES), *arguments]


def _with_own_programs(python: str, path: str) -> str:
    """PATH as if the environment were activated: SGLang runs `ninja` by name when it compiles a kernel."""
    if not (found := shutil.which(python, path=path)):
        return path
    program = Path(found).absolute()
    # A venv's python is a link out of its environment. Any other link leads into one.
    if not (program.parent.parent / "pyvenv.cfg").exists():
        program = program.resolve()
    folder = str(program.parent)
    # The system's folder goes last, or its compilers would hide those that the user has put before them.
    if folder in os.defpath.split(os.pathsep):
        return os.pathsep.join([path, folder])
    return os.pathsep.join([folder, path])


def installed_sglang() -> str | None:
    if importlib.util.find_spec("sglang"):
        return sys.executable
    program = shutil.which("sglang")
    return str(Path(program).resolve().with_name("python3")) if program else None


def make_ready(interpreter: Interpreter, disaggregated: bool, stop: threading.Event) -> None:
    """Pull the image, or install the CPU runtime, if the Python is in either. Any other Python has to be there."""
    if interpreter.image:
        mounts.of_recipe(interpreter.image.mounts)  # a wrong path fails here, before the pull
        _require_a_start(interpreter, interpreter.image, images.pull(interpreter.image, stop), stop)
    elif interpreter.python == str(cpu.python()):
        cpu.install(stop, disaggregated)
    elif not shutil.which(interpreter.python, path=interpreter.environment()["PATH"]):
        raise FatalError(
            f"No SGLang was found to launch ({interpreter.python} is not a program here). Install sglang in an "
            "environment of its own and set server.launch.python or TRACEMILL_SGLANG_PYTHON to its python, "
            "name its image in server.launch.image, or attach to a running server with server.urls."
        )


def _require_a_start(interpreter: Interpreter, image: Image, pulled: Pulled, stop: threading.Event) -> None:
    """Else an engine's refusal would show later, as though it were a fault of SGLang's."""
    # A pass is remembered, since every task asks, and Pyxis unpacks the whole image for each command.
    passed = servers_folder() / ".started" / images.short_hash(f"{interpreter.python} {image} {pulled}")
    if passed.exists():
        return
    command = in_container(image, pulled, [interpreter.python, "-S", "-c", "pass"])
    result = processes.run(command, stop, env=interpreter.environment())
    if result.returncode:
        said = "\n".join(result.stderr.splitlines()[-5:])
        raise FatalError(
            f"{pulled.engine} cannot start {interpreter.python} in {image.reference}:\n{said}\n"
            "If the image has its Python elsewhere, set server.launch.python. For NVIDIA's GPUs, Docker and Podman "
            "need NVIDIA's Container Toolkit. server.launch.engine chooses another engine, and engine_args its options."
        )
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
