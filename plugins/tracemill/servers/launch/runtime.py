"""The Python environment that SGLang runs in: the user's own on a GPU host, ours on a CPU."""

import importlib.util
import os
import shutil
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracemill.errors import FatalError
from tracemill.recipe.schema import Launch
from tracemill.servers.host import cpu, gpus


@dataclass(frozen=True)
class Runtime:
    python: str
    on_cpu: bool
    env: dict[str, str]
    flags: dict[str, Any] = field(default_factory=dict)  # defaults that this runtime needs
    why_cpu: str = ""
    missed_gpu: bool = False  # the CPU was chosen, though the host seems to have a GPU

    def environment(self) -> dict[str, str]:
        # The server may run a model's own code, and needs none of Airflow's or storage's secrets.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "_AIRFLOW", "AWS_"))}
        # With this set, every start compiles every module again.
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        # Logprobs before temperature is applied, which is what the replay proof can reproduce.
        ours = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        environment = inherited | ours | self.env
        return environment | {"PATH": _with_own_programs(self.python, environment.get("PATH", os.defpath))}


def _with_own_programs(python: str, path: str) -> str:
    """PATH as if the environment were activated: SGLang runs `ninja` by name when it compiles a kernel."""
    if not (found := shutil.which(python, path=path)):
        return path
    program = Path(found).absolute()
    # A venv's python is a link out of its environment. Any other link leads into one.
    folder = str((program if (program.parent.parent / "pyvenv.cfg").exists() else program.resolve()).parent)
    # The system's folder goes last, or its compilers would hide those that the user has put before them.
    return os.pathsep.join([path, folder] if folder in os.defpath.split(os.pathsep) else [folder, path])


def choose_runtime(launch: Launch) -> Runtime:
    """Installs nothing; `cpu.install` does, when a server is really needed."""
    python = launch.python or os.environ.get("TRACEMILL_SGLANG_PYTHON")
    absence = gpus.absence() if launch.device == "auto" and not python else None
    if launch.device != "cpu" and not absence:
        return Runtime(python or _installed_sglang() or "python-with-sglang", False, launch.env)
    why, missed = (absence.why, absence.suspicious) if absence else ("server.launch.device is cpu", False)
    return Runtime(launch.python or str(cpu.python()), True, {**cpu.ENVIRONMENT, **launch.env}, cpu.FLAGS, why, missed)


def make_ready(runtime: Runtime, stop: threading.Event) -> None:
    if runtime.python == str(cpu.python()):
        cpu.install(stop)
    elif not shutil.which(runtime.python, path=runtime.environment()["PATH"]):
        raise FatalError(
            f"No SGLang was found to launch ({runtime.python} is not a program here). Install sglang in an "
            "environment of its own and set server.launch.python or TRACEMILL_SGLANG_PYTHON to its python, "
            "or attach to a running server with server.urls."
        )


def _installed_sglang() -> str | None:
    if importlib.util.find_spec("sglang"):
        return sys.executable
    program = shutil.which("sglang")
    return str(Path(program).resolve().with_name("python3")) if program else None
