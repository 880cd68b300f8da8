"""What `tracemill check` says of a launch: every process, with its host, GPUs, ports, flags and KV pool."""

import shlex
import threading
from typing import Any, NamedTuple

from tracemill.cli.terminal import say
from tracemill.errors import TracemillError
from tracemill.launch.groups import HostGroup
from tracemill.launch.plan.flags import to_argv
from tracemill.launch.plan.parallel import number
from tracemill.launch.plan.process import Origin, PlannedProcess
from tracemill.launch.plan.runtime import choose_runtime
from tracemill.launch.plan.topology import PlannedServer, Ports, Site, Topology
from tracemill.launch.servers import Servers
from tracemill.launch.slurm import SlurmGroup

# Of the many values that SGLang's resolver sets, these bear on the output, the memory or the speed of text.
_WORTH_SHOWING = (
    *("dtype", "quantization", "kv_cache_dtype", "mem_fraction_static", "max_running_requests", "page_size"),
    *("chunked_prefill_size", "attention_backend", "moe_runner_backend", "ep_size", "attn_dp_size"),
)


class Outlook(NamedTuple):
    context: int | None  # the shortest that any server would be given
    refusals: list[str]


def show_launch(servers: Servers) -> Outlook:
    topology = servers.topology
    if topology.launch.image:
        say(f"Image:    {topology.launch.image}")
    if drafter := topology.drafter:
        say(f"Drafter:  {drafter.path} ({drafter.flags['speculative_algorithm']}, {drafter.id})")
    contexts = []
    refusals: list[str] = []
    for group in servers.groups:
        if isinstance(group, SlurmGroup):
            _show_job(group, refusals)
        planned = _planned(topology, group, refusals)
        shown: set[str] = set()
        for replica, server in enumerate(planned):
            _show_server(topology, server, replica, group.host_names, shown)
        processes = [process for server in planned for process in server]
        refusals += _show_fit(group, processes)
        contexts += [int(number(process.flags, "context_length")) for process in processes]
    return Outlook(min(filter(None, contexts), default=None), list(dict.fromkeys(refusals)))


def _show_job(group: SlurmGroup, refusals: list[str]) -> None:
    try:
        say(f"Job:      {shlex.join(['sbatch', *group.sbatch_options()])}")
    except TracemillError as error:
        refusals.append(f"A launch would be refused. {error}")
    say("What depends on the nodes' GPUs or memory is chosen again on them, once the job runs.")


def _planned(topology: Topology, group: HostGroup | SlurmGroup, refusals: list[str]) -> list[PlannedServer]:
    """If SGLang can't be asked, that is a refusal, and the plan is made without its answers."""
    surveys = []
    try:
        surveys = group.surveys()
        return group.preparation.plan(surveys, threading.Event(), installs=False)
    except TracemillError as error:
        refusals.append(f"A launch would be refused. {error}")
    sites = [Site(survey, choose_runtime(topology.launch, survey)) for survey in surveys]
    return topology.plan_servers(sites) if sites else []


def _show_server(
    topology: Topology, server: PlannedServer, replica: int, host_names: list[str], shown: set[str]
) -> None:
    """`shown` has the roles whose flags have been explained already."""
    model = topology.model
    ports = topology.fixed_ports(server, replica) or _placeholders(server)
    paths = {"model_path": topology.launch.model_path or model.path}
    if model.tokenizer_path != model.path:
        paths["tokenizer_path"] = model.tokenizer_path
    if topology.drafter:
        paths["speculative_draft_model_path"] = "COPY_OF_THE_DRAFTER"
    for process in server:
        host = host_names[process.host] or "this host"
        gpus = _listed("GPU", [gpu.index for gpu in process.gpus])
        say(f"Process:  {process.role} on {host}; {gpus}; {_ports_of(process, ports)}", "bold")
        say(f"Launch:   {shlex.join(topology.argv(server, process, ports, paths))}")
        if process.role not in ("router", "rank", *shown):
            shown.add(process.role)
            _show_origins(process)


def _show_origins(process: PlannedProcess) -> None:
    command = process.command
    for origin in Origin:
        flags = {
            name: value for name, value in process.flags.items() if process.origins.get(name, Origin.OURS) is origin
        }
        if command and origin is Origin.COOKBOOK:
            say(f"  From {command.title}: {_words(command.env | flags)}")
            say(f"    See {command.shipped.url}")
        elif words := _words(flags):
            say(f"  From {origin}: {words}")
    answer = process.resolution
    if answer and answer.in_force:
        names = [name for name in answer.chosen if name in _WORTH_SHOWING or name in process.flags]
        values = {name: answer.in_force[name] for name in names}
        rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in values.items()}
        say(f"  From SGLang {answer.version}'s resolver: {_words(rounded) or 'nothing'}")
    for effect, options in (command.withheld if command else {}).items():
        missing = {name: value for name, value in options.items() if str(process.in_force.get(name)) != str(value)}
        if missing := {name: value for name, value in missing.items() if name not in process.env}:
            say(f"  Options in that command, not taken since they would {effect}: {_words(missing)}")


def _words(settings: dict[str, Any]) -> str:
    """Variables, whose names are in capitals, and flags."""
    variables = [f"{name}={value}" for name, value in settings.items() if name.isupper()]
    return shlex.join([*variables, *to_argv({name: value for name, value in settings.items() if not name.isupper()})])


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


def _show_fit(group: HostGroup | SlurmGroup, processes: list[PlannedProcess]) -> list[str]:
    """Returns the refusals."""
    styles: dict[str, str] = {}  # by line, so that what holds for all replicas is said once
    refusals = []
    for process in processes:
        fit = group.preparation.fit_of(process, processes)
        host = group.host_names[process.host]
        prefix = f"{host}: " if host else ""
        styles |= {prefix + note: "" for note in fit.notes}
        styles |= {prefix + warning: "yellow" for warning in fit.warnings}
        refusals += [f"A launch on {host or 'this host'} would be refused. {problem}" for problem in fit.problems]
    for line, style in styles.items():
        say(line, style)
    return refusals
