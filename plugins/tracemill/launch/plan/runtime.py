"""Which SGLang a launch runs on a host."""

from dataclasses import dataclass, field, replace
from typing import Any

from tracemill.digest import digest
from tracemill.launch.agent import cpu
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.images import Image
from tracemill.launch.agent.survey import Survey
from tracemill.recipe.launch import Launch


@dataclass(frozen=True)
class Runtime:
    """Which Python SGLang runs in on a host: an image's, or else the user's own on GPUs and ours on a CPU."""

    python: str
    on_cpu: bool
    env: dict[str, str] = field(default_factory=dict)  # defaults that this runtime needs, as are the flags
    flags: dict[str, Any] = field(default_factory=dict)
    why_cpu: str = ""
    image: Image | None = None

    @property
    def identity(self) -> str:
        """Two servers are the same only if this is."""
        return digest(self.python, self.image) if self.image else self.python

    def interpreter(self, env: dict[str, str]) -> Interpreter:
        return Interpreter(self.python, env, self.image)


def choose_runtime(launch: Launch, host: Survey) -> Runtime:
    if launch.image:
        return _in_image(launch, launch.image, host)
    in_recipe = launch.python and _on_host(launch.python, host)
    users_own = in_recipe or host.variables.get("TRACEMILL_SGLANG_PYTHON")
    on_cpu = Runtime(in_recipe or host.cpu_python, on_cpu=True, env=host.cpu_environment, flags=cpu.FLAGS)
    if launch.device == "cpu":
        return replace(on_cpu, why_cpu="server.launch.device is cpu")
    if launch.device == "auto" and host.no_gpu and not host.no_gpu.suspicious and not users_own:
        return replace(on_cpu, why_cpu=host.no_gpu.why)
    return Runtime(users_own or host.sglang_python or "python-with-sglang", on_cpu=False)


def _in_image(launch: Launch, reference: str, host: Survey) -> Runtime:
    engine = None if launch.engine == "auto" else launch.engine
    image = Image(_on_host(reference, host), engine, launch.engine_args, launch.mounts)
    runtime = Runtime(launch.python or "python3", on_cpu=False, image=image)
    env = {name: value for name, value in host.cpu_environment.items() if name != "PYTHONPATH"}  # our runtime's shims
    on_cpu = replace(runtime, on_cpu=True, env=env, flags=cpu.FLAGS, image=replace(image, gpus=False))
    if launch.device == "cpu":
        return replace(on_cpu, why_cpu="server.launch.device is cpu")
    if launch.device == "auto" and host.no_gpu and not host.no_gpu.suspicious:
        return replace(on_cpu, why_cpu=host.no_gpu.why)
    return runtime


def _on_host(path: str, host: Survey) -> str:
    return host.user_home + path.removeprefix("~") if path.startswith("~/") else path
