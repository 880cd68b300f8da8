"""What `tracemill check` says of a launch: every process, with its host, GPUs, ports, flags and KV pool."""

import shlex
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tracemill.errors import TracemillError
from tracemill.launch.groups import HostGroup
from tracemill.launch.plan.flags import to_argv
from tracemill.launch.plan.parallel import number
from tracemill.launch.plan.process import Origin, PlannedProcess
from tracemill.launch.plan.runtime import choose_runtime
from tracemill.launch.plan.topology import PlannedServer, Ports, Site, Topology
from tracemill.launch.servers import Servers
from tracemill.launch.slurm import SlurmGroup
from tracemill.recipe.fields import without_secrets

# Of the many values that SGLang's resolver sets, these bear on the output, the memory or the speed of text.
_WORTH_SHOWING = (
    *("dtype", "quantization", "kv_cache_dtype", "mem_fraction_static", "max_running_requests", "page_size"),
    *("chunked_prefill_size", "attention_backend", "moe_runner_backend", "ep_size", "attn_dp_size"),
)


class Line(NamedTuple):
    text: str
    style: str = ""

    @classmethod
    def warning(cls, text: str) -> Self:
        return cls(text, "yellow")

    @property
    def is_warning(self) -> bool:
        return self.style == "yellow"


@dataclass(frozen=True)
class Process:
    role: str
    host: str | None  # None for this one
    gpus: list[str]
    command: list[str]


@dataclass
class Outlook:
    lines: list[Line] = field(default_factory=list)  # for people
    processes: list[Process] = field(default_factory=list)
    context: int | None = None  # the shortest that any server would be given
    refusals: list[str] = field(default_factory=list)

    def say(self, text: str, style: str = "") -> None:
        self.lines.append(Line(text, style))

    def refuse(self, text: str) -> None:
        if text not in self.refusals:
            self.refusals.append(text)


def outlook_of(servers: Servers) -> Outlook:
    topology = servers.topology
    outlook = Outlook()
    if topology.launch.image:
        outlook.say(f"Image:    {topology.launch.image}")
    if drafter := topology.drafter:
        outlook.say(f"Drafter:  {drafter.path} ({drafter.flags['speculative_algorithm']}, {drafter.id})")
    contexts = []
    for group in servers.groups:
        if isinstance(group, SlurmGroup):
            _add_job(outlook, group)
        planned = _planned(outlook, topology, group)
        explained: set[str] = set()
        for replica, server in enumerate(planned):
            _add_server(outlook, topology, server, replica, group.host_names, explained)
        processes = [process for server in planned for process in server]
        _add_fit(outlook, group, processes)
        contexts += [int(number(process.flags, "context_length")) for process in processes]
    outlook.context = min(filter(None, contexts), default=None)
    return outlook


def _add_job(outlook: Outlook, group: SlurmGroup) -> None:
    try:
        outlook.say(f"Job:      {shlex.join(['sbatch', *group.sbatch_options()])}")
    except TracemillError as error:
        outlook.refuse(f"A launch would be refused. {error}")
    outlook.say("What depends on the nodes' GPUs or memory is chosen again on them, once the job runs.")


def _planned(outlook: Outlook, topology: Topology, group: HostGroup | SlurmGroup) -> list[PlannedServer]:
    """If SGLang can't be asked, that is a refusal, and the plan is made without its answers."""
    surveys = []
    try:
        surveys = group.surveys()
        return group.preparation.plan(surveys, threading.Event(), installs=False)
    except TracemillError as error:
        outlook.refuse(f"A launch would be refused. {error}")
    sites = [Site(survey, choose_runtime(topology.launch, survey)) for survey in surveys]
    return topology.plan_servers(sites) if sites else []


def _add_server(
    outlook: Outlook,
    topology: Topology,
    server: PlannedServer,
    replica: int,
    host_names: list[str],
    explained: set[str],
) -> None:
    """`explained` has the roles whose flags have been explained already."""
    model = topology.model
    ports = topology.fixed_ports(server, replica) or _placeholders(server)
    paths = {"model_path": topology.launch.model_path or model.path}
    if model.tokenizer_path != model.path:
        paths["tokenizer_path"] = model.tokenizer_path
    if topology.drafter:
        paths["speculative_draft_model_path"] = "COPY_OF_THE_DRAFTER"
    for process in server:
        host = host_names[process.host] or None
        gpus = [gpu.index for gpu in process.gpus]
        command = list(map(without_secrets, topology.argv(server, process, ports, paths)))
        outlook.processes.append(Process(process.role, host, gpus, command))
        where = f"{host or 'this host'}; {_listed('GPU', gpus)}; {_ports_of(process, ports)}"
        outlook.say(f"Process:  {process.role} on {where}", "bold")
        outlook.say(f"Launch:   {shlex.join(command)}")
        if process.role not in ("router", "rank", *explained):
            explained.add(process.role)
            outlook.lines += map(Line, _origins(process))


def _origins(process: PlannedProcess) -> Iterator[str]:
    command = process.command
    for origin in Origin:
        flags = {
            name: value for name, value in process.flags.items() if process.origins.get(name, Origin.OURS) is origin
        }
        if command and origin is Origin.COOKBOOK:
            yield f"  From {command.title}: {_words(command.env | flags)}"
            yield f"    See {command.shipped.url}"
        elif words := _words(flags):
            yield f"  From {origin}: {words}"
    answer = process.resolution
    if answer and answer.in_force:
        names = [name for name in answer.chosen if name in _WORTH_SHOWING or name in process.flags]
        values = {name: answer.in_force[name] for name in names}
        rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in values.items()}
        yield f"  From SGLang {answer.version}'s resolver: {_words(rounded) or 'nothing'}"
    for effect, options in (command.withheld if command else {}).items():
        missing = {name: value for name, value in options.items() if str(process.in_force.get(name)) != str(value)}
        if missing := {name: value for name, value in missing.items() if name not in process.env}:
            yield f"  Options in that command, not taken since they would {effect}: {_words(missing)}"


def _words(settings: dict[str, Any]) -> str:
    """Variables, whose names are in capitals, and flags."""
    variables = [f"{name}={value}" for name, value in settings.items() if name.isupper()]
    flags = to_argv({name: value for name, value in settings.items() if not name.isupper()})
    return shlex.join(map(without_secrets, [*variables, *flags]))


def _placeholders(server: PlannedServer) -> Ports:
    """Words such as PORT and DECODE_0_PORT, for the ports that are chosen only at the start."""
    names = [name for process in server for name in process.ports]
    return {name: f"{name}-port".upper().replace("-", "_").removeprefix("SERVER_") for name in names}


def _ports_of(process: PlannedProcess, ports: Ports) -> str:
    named = [str(ports[name]) for name in process.ports if "+" not in name]  # "nodes+1" follows on from "nodes"
    text = _listed("port", named)
    if following := len(process.ports) - len(named):
        text += f" and the {following} after it"
    return text


def _listed(noun: str, items: list[str]) -> str:
    if not items:
        return f"no {noun}"
    if len(items) == 1:
        return f"{noun} {items[0]}"
    return f"{noun}s {', '.join(items)}"


def _add_fit(outlook: Outlook, group: HostGroup | SlurmGroup, processes: list[PlannedProcess]) -> None:
    lines = []
    for process in processes:
        fit = group.preparation.fit_of(process, processes)
        host = group.host_names[process.host]
        prefix = f"{host}: " if host else ""
        lines += [Line(prefix + note) for note in fit.notes]
        lines += [Line.warning(prefix + warning) for warning in fit.warnings]
        for problem in fit.problems:
            outlook.refuse(f"A launch on {host or 'this host'} would be refused. {problem}")
    outlook.lines += dict.fromkeys(lines)  # what holds for all replicas is said once
