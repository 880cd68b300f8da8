"""One process of a server, as planned."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import Role
from tracemill.launch.agent.gpus import Gpu
from tracemill.launch.agent.survey import Survey
from tracemill.launch.plan.answers import Resolution
from tracemill.launch.plan.cookbook import Adapted
from tracemill.launch.plan.parallel import taken, visible
from tracemill.launch.plan.runtime import Runtime
from tracemill.launch.plan.sizing import Sizing


class Origin(StrEnum):
    """Where a flag comes from."""

    RECIPE = "the recipe"
    DATA_SET = "the data set's first server"
    DRAFTER = "the drafter"
    COOKBOOK = "SGLang's cookbook"
    OURS = "tracemill"
    MEMORY = "tracemill, to enlarge the KV pool"


@dataclass(frozen=True)
class PlannedProcess:
    role: Role
    survey: Survey  # of its host
    runtime: Runtime
    flags: dict[str, Any]  # without ports and paths, which are known only when it starts
    env: dict[str, str]
    bind: str  # the address on which it listens
    ports: tuple[str, ...]  # their names; it answers HTTP on the first
    host: int = 0  # its host's index in the group
    origins: dict[str, Origin] = field(default_factory=dict)  # of the flags. One that isn't here is ours.
    command: Adapted | None = None  # of the cookbook, if the flags start from one
    passed_over: tuple[str, ...] = ()  # a sentence on each better command that can't be used
    resolution: Resolution | None = None  # if SGLang could be asked
    dist_port: str | None = None  # the name of the port of dist_init_addr, if we set that
    sizing: Sizing | None = None  # on a CPU
    identity: str = ""  # the same in all recipes that would start this same process

    @property
    def interpreter(self) -> Interpreter:
        return self.runtime.interpreter(self.env)

    @property
    def visible_gpus(self) -> list[Gpu]:
        named = self.variable("CUDA_VISIBLE_DEVICES")
        if self.role == "router" or self.runtime.on_cpu or "MIG-" in (named or ""):
            return []
        return visible(self.survey.gpus, named)

    @property
    def gpus(self) -> list[Gpu]:
        return taken(self.flags, self.visible_gpus)

    @property
    def in_force(self) -> dict[str, Any]:
        """The flags, with what SGLang's resolver has made of them if it was asked."""
        return self.flags | (self.resolution.in_force if self.resolution else {})

    def variable(self, name: str) -> str | None:
        """An environment variable, as the process will see it."""
        return self.env.get(name, self.survey.variables.get(name))

    def with_defaults(self, origin: Origin, defaults: dict[str, Any]) -> "PlannedProcess":
        """The flags that it has go over these. They come last too, so that they win under another spelling."""
        added = {name: value for name, value in defaults.items() if name not in self.flags}
        return replace(self, flags=added | self.flags, origins=dict.fromkeys(added, origin) | self.origins)
