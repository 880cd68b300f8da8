"""Which SGLang a launch runs on a host."""

from dataclasses import dataclass, field, replace
from typing import Any

from tracemill.launch.agent import cpu
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.survey import Survey
from tracemill.recipe.launch import Launch


@dataclass(frozen=True)
class Runtime:
    """Which Python SGLang runs in on a host: the user's own on GPUs, ours on a CPU."""

    python: str
    on_cpu: bool
    env: dict[str, str] = field(default_factory=dict)  # defaults that this runtime needs, as are the flags
    flags: dict[str, Any] = field(default_factory=dict)
    why_cpu: str = ""

    @property
    def identity(self) -> str:
        """Two servers are the same only if this is."""
        return self.python

    def interpreter(self, env: dict[str, str]) -> Interpreter:
        return Interpreter(self.python, env)


def choose_runtime(launch: Launch, host: Survey) -> Runtime:
    in_recipe = launch.python
    if in_recipe and in_recipe.startswith("~/"):
        in_recipe = host.user_home + in_recipe.removeprefix("~")
    users_own = in_recipe or host.variables.get("TRACEMILL_SGLANG_PYTHON")
    on_cpu = Runtime(in_recipe or host.cpu_python, on_cpu=True, env=host.cpu_environment, flags=cpu.FLAGS)
    if launch.device == "cpu":
        return replace(on_cpu, why_cpu="server.launch.device is cpu")
    if launch.device == "auto" and host.no_gpu and not host.no_gpu.suspicious and not users_own:
        return replace(on_cpu, why_cpu=host.no_gpu.why)
    return Runtime(users_own or host.sglang_python or "python-with-sglang", on_cpu=False)
