"""From a recipe and what its hosts have to the processes that serve it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.launch.agent.folder import Role
from tracemill.launch.agent.network import authority, reachable
from tracemill.launch.agent.survey import Survey
from tracemill.launch.plan.answers import ShippedCommand
from tracemill.launch.plan.choice import Chooser, Resolve
from tracemill.launch.plan.fit import Demand, assess
from tracemill.launch.plan.flags import merged_flags, to_argv
from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.parallel import first_gpu, gpu_step, is_sized, layout, spelled_out
from tracemill.launch.plan.process import Origin, PlannedProcess
from tracemill.launch.plan.runtime import Runtime
from tracemill.launch.plan.sizing import size_for
from tracemill.launch.plan.speculation import speculating
from tracemill.model.drafting import DrafterSpec
from tracemill.model.spec import OUTPUT_FLAGS, ModelSpec
from tracemill.recipe.launch import Launch

Ports = Mapping[str, int | str]  # by name

_LOOPBACK = "127.0.0.1"
_DP_ATTENTION_PORTS = 14  # if SGLang can't be asked
_DAY = 86400
_OURS_TO_SET = ("nnodes", "node_rank", "dist_init_addr", "disaggregation_mode", "disaggregation_bootstrap_port")
# The router drops a request's stream_interval, and a stream that repeats all ids for each token is quadratic.
_BEHIND_A_ROUTER = {"incremental_streaming_output": True, "stream_interval": 32}
_TRANSFER_ON_A_CPU = {
    "prefill": {"disaggregation_transfer_backend": "mooncake_tcp"},
    "decode": {
        "disaggregation_transfer_backend": "mooncake_tcp",
        "disaggregation_decode_retraction_backup": "cpu_tensor",
    },
}
# Retries, hangs and restarts are ours to handle. The router's would pay twice, or shut a busy server out.
_ROUTER = {
    "pd_disaggregation": True,
    "request_timeout_secs": _DAY,
    "disable_retries": True,
    "disable_circuit_breaker": True,
    "disable_health_check": True,
    "worker_startup_check_interval": 1,
    "decode_policy": "round_robin",
}


@dataclass(frozen=True)
class Site:
    """A host, and the SGLang that a launch would run there."""

    survey: Survey
    runtime: Runtime
    commands: list[ShippedCommand] = field(default_factory=list)  # for the model on its GPUs
    resolve: Resolve = lambda process: None
    lacks_engine: bool = False  # it is a login node that can't run the image


# The processes behind one address. The first is the head, which answers there. The others start and stop with it.
PlannedServer = list[PlannedProcess]


@dataclass(frozen=True)
class Topology:
    """A recipe's launch, from which the servers on any group of hosts follow."""

    model: ModelSpec
    launch: Launch
    size: Footprint
    hang_timeout: float
    reply_tokens: int
    concurrency: int | None

    @property
    def drafter(self) -> DrafterSpec | None:
        return self.model.drafter if self.launch.drafter else None

    @property
    def demand(self) -> Demand:
        return Demand(self.model, self.size, self.reply_tokens)

    def plan_servers(self, sites: Sequence[Site]) -> list[PlannedServer]:
        """The servers on one host, or the one server that spans `launch.nodes` hosts."""
        launch = self.launch
        require_valid(self.model, launch)
        if launch.nodes > 1:
            return [self._identified(self._ranks(sites))]
        if launch.prefill:
            return [self._identified(self._prefill_and_decode(sites[0]))]
        return [self._identified([process], replica) for replica, process in enumerate(self._replicas(sites[0]))]

    def argv(self, server: PlannedServer, process: PlannedProcess, ports: Ports, paths: Mapping[str, str]) -> list[str]:
        """`paths`: where the process's host has the model_path, and a tokenizer or a drafter, by their flags."""
        where = {"host": process.bind, "port": ports[process.ports[0]]}
        if process.role == "router":
            sides = [word for side in server[1:] for word in _listed_for_the_router(side, ports)]
            flags = process.flags | where | {"prometheus_host": _LOOPBACK, "prometheus_port": ports["metrics"]}
            return [process.runtime.python, "-m", "sglang_router.launch_router", *to_argv(flags), *sides]
        flags = {"model_path": paths["model_path"], "served_model_name": self.model.path, **process.flags, **paths}
        # SGLang's watchdog times the warm-up's steps too. The supervisor ends a hang, so it need never fire first.
        flags.setdefault("watchdog_timeout", math.ceil(max(self.launch.ready_timeout, 2 * self.hang_timeout)))
        if process.dist_port:
            address = server[0].env["SGLANG_HOST_IP"] if self.launch.nodes > 1 else _LOOPBACK
            flags["dist_init_addr"] = authority(address, ports[process.dist_port])
        if process.role == "prefill":
            flags["disaggregation_bootstrap_port"] = ports[process.ports[1]]
        return [process.runtime.python, "-m", "sglang.launch_server", *to_argv(flags | where)]

    def fixed_ports(self, server: PlannedServer, replica: int) -> dict[str, int] | None:
        """With `launch.port`, all ports follow on from it. Without, free ones are chosen at the start."""
        if self.launch.port is None:
            return None
        names = [name for process in server for name in process.ports]
        first = self.launch.port + replica * len(names)
        return {name: first + offset for offset, name in enumerate(names)}

    def _asked_for(self, role: Role, site: Site, args: dict[str, Any], ports: tuple[str, ...]) -> PlannedProcess:
        """The process as the recipe has it, before anything is chosen for its host."""
        launch = self.launch
        # The warm-up compiles kernels, which can take far longer than the 600 s that SGLang gives it.
        env = {"SGLANG_WARMUP_TIMEOUT": f"{launch.ready_timeout:g}", **site.runtime.env, **launch.env}
        process = PlannedProcess(
            role,
            site.survey,
            site.runtime,
            flags=merged_flags(self.model, args),
            env=env,
            bind=site.survey.address if launch.slurm and launch.host == _LOOPBACK else launch.host,
            ports=ports,
            origins=dict.fromkeys(spelled_out(args), Origin.RECIPE),
        )
        return speculating(process, self.drafter, self.concurrency)

    def _chosen(self, process: PlannedProcess, site: Site, *, gpus: int, sharers: int = 1) -> PlannedProcess:
        """The process with all its flags. It may take so many `gpus`, or shares the CPU among `sharers` copies."""
        chooser = Chooser(self.demand, site.resolve)
        if not site.runtime.on_cpu:
            return chooser.choose(process, site.commands, gpus)
        if (nodes := self.launch.nodes) > 1 and not is_sized(process.flags):
            process = process.with_defaults(Origin.OURS, {"tp_size": nodes})
        machine = site.survey.machine
        sizing = size_for(
            self.size,
            replace(machine, memory=machine.memory // sharers, cores=max(1, machine.cores // sharers)),
            model_context=self.model.context,
            asked=process.flags,
            threads=self.launch.env.get("OMP_NUM_THREADS"),
            first_dtype=self.model.first_traits.get("dtype"),
        )
        process = process.with_defaults(Origin.OURS, site.runtime.flags | sizing.flags)
        process = replace(process, sizing=sizing, env=process.env | {"OMP_NUM_THREADS": sizing.threads})
        if not self.launch.slurm and assess(self.demand, process).problems:
            return process  # to ask SGLang would install the runtime in vain
        return chooser.resolved(process)

    def _replicas(self, site: Site) -> list[PlannedProcess]:
        asked = self._asked_for("server", site, self.launch.args, ports=("server",))
        gpus = _gpus_left(asked)
        count = self.launch.replicas
        if count == "auto":
            replica = self._chosen(asked, site, gpus=gpus)
            count = max(1, gpus // layout(replica.flags).on_this_host)
        else:
            replica = self._chosen(asked, site, gpus=gpus // count, sharers=count)
        return _side_by_side([_with_dist_ports(replica, "dist")] * count)

    def _ranks(self, sites: Sequence[Site]) -> PlannedServer:
        """All get the flags that were chosen on the first host."""
        asked = self._asked_for("server", sites[0], self.launch.args, ports=("server",))
        asked = asked.with_defaults(Origin.OURS, {"nnodes": len(sites), "node_rank": 0})
        head = self._chosen(asked, sites[0], gpus=min(_gpus_left(replace(asked, survey=s.survey)) for s in sites))
        ranks = [_with_dist_ports(head, "nodes")]
        for rank, site in enumerate(sites[1:], 1):
            process = replace(head, role="rank", host=rank, survey=site.survey, runtime=site.runtime, bind=_LOOPBACK)
            process = replace(process, flags=head.flags | {"node_rank": rank}, ports=(f"rank-{rank}",))
            ranks.append(replace(process, dist_port="nodes", resolution=head.resolution and site.resolve(process)))
        return [replace(process, env=process.env | self._rank_variables(process)) for process in ranks]

    def _rank_variables(self, process: PlannedProcess) -> dict[str, str]:
        variables = self._network_variables(process.survey)
        # Else SGLang wants a NUMA node on this host for each rank of the whole server.
        if process.runtime.on_cpu and "SGLANG_CPU_OMP_THREADS_BIND" not in process.env:
            cores = [f"0-{process.survey.machine.cores - 1}"] * layout(process.flags).shards
            variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(cores)
        return variables

    def _network_variables(self, host: Survey) -> dict[str, str]:
        """The ranks talk through the interface that the recipe names, or else the one at which the host was reached."""
        named = [self.launch.env.get(f"{library}_SOCKET_IFNAME", "").lstrip("=") for library in ("GLOO", "NCCL")]
        reached_at = [name for name, address in host.interfaces.items() if address == host.address]
        for name in named + reached_at:
            if name in host.interfaces:
                nccl = self.launch.env.get("NCCL_SOCKET_IFNAME", f"={name}")  # without =, it is a prefix
                return {"SGLANG_HOST_IP": host.interfaces[name], "GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": nccl}
        return {"SGLANG_HOST_IP": host.address}

    def _prefill_and_decode(self, site: Site) -> PlannedServer:
        launch = self.launch
        assert launch.prefill and launch.decode
        prefills, decodes = launch.prefill.replicas, launch.decode.replicas

        def asked_for(role: Role, own_args: dict[str, Any]) -> PlannedProcess:
            defaults: dict[str, Any] = {"disaggregation_mode": role, **_BEHIND_A_ROUTER}
            if site.runtime.on_cpu:
                defaults |= _TRANSFER_ON_A_CPU[role]
            process = self._asked_for(role, site, _side_args(launch, own_args), ports=())
            # A prompt waits on the prefill side until a decode slot is free, and SGLang would fail it after 300 s.
            env = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": str(_DAY)} | process.env
            return replace(process.with_defaults(Origin.OURS, defaults), env=env)

        prefill, decode = asked_for("prefill", launch.prefill.args), asked_for("decode", launch.decode.args)
        prefill, decode = self._both_chosen(prefill, decode, site)
        sides = [replace(prefill, ports=(f"prefill-{n}", f"bootstrap-{n}")) for n in range(prefills)]
        sides += [replace(decode, ports=(f"decode-{n}",)) for n in range(decodes)]
        sides = [_with_dist_ports(side, f"{side.ports[0]}-dist") for side in sides]
        flags = _ROUTER | {"worker_startup_timeout_secs": math.ceil(launch.ready_timeout)}
        # The router needs none of the CPU runtime's shims, and starts seconds sooner without them.
        router = PlannedProcess(
            "router", site.survey, site.runtime, flags, dict(launch.env), bind=decode.bind, ports=("router", "metrics")
        )
        return [replace(router, resolution=decode.resolution and site.resolve(router)), *_side_by_side(sides)]

    def _both_chosen(
        self, prefill: PlannedProcess, decode: PlannedProcess, site: Site
    ) -> tuple[PlannedProcess, PlannedProcess]:
        """The sides have to lay out their KV caches alike, so they start from the same command, or from none."""
        assert self.launch.prefill and self.launch.decode
        prefills, decodes = self.launch.prefill.replicas, self.launch.decode.replicas
        count = prefills + decodes
        gpus = _gpus_left(decode)
        share = gpus // count
        if is_sized(prefill.flags):
            share = (gpus - prefills * layout(prefill.flags).on_this_host) // decodes
        decoding = self._chosen(decode, site, gpus=share, sharers=count)
        share = (gpus - decodes * layout(decoding.flags).on_this_host) // prefills
        same = replace(site, commands=[decoding.command.shipped] if decoding.command else [])
        prefilling = self._chosen(prefill, same, gpus=share, sharers=count)
        if decoding.command and not prefilling.command:
            others = [command for command in site.commands if command != decoding.command.shipped]
            return self._both_chosen(prefill, decode, replace(site, commands=others))
        return prefilling, decoding

    def _identified(self, server: PlannedServer, replica: int = 0) -> PlannedServer:
        """Recipes that would start the same server share one. Prompts arrive as ids, so the template plays no part."""
        launch = self.launch
        model = [self.model.parts[name] for name in ("weights", "config", "tokenizer")]
        if self.drafter:
            model.append(self.drafter.id)
        where = [self.model.path, launch.model_path, launch.host, launch.port, replica]
        processes = [
            [each.runtime.identity, _settled_flags(each), each.ports[0], each.env.get("SGLANG_HOST_IP")]
            for each in server
        ]
        whole = digest(model, where, sorted(launch.env.items()), processes)
        return [replace(process, identity=digest(whole, index)[:12]) for index, process in enumerate(server)]


def require_valid(model: ModelSpec, launch: Launch) -> None:
    """Refuse what is wrong on any host."""
    sides = [side for side in (launch.prefill, launch.decode) if side]
    for side in sides:
        merged_flags(model, _side_args(launch, side.args))
        for name in side.args:
            if name in OUTPUT_FLAGS:
                raise UsageError(f"{name} changes the replies, so both sides need it. Move it to server.launch.args.")
    spread = layout(merged_flags(model, launch.args))
    speculates = launch.drafter or launch.args.get("speculative_algorithm")
    if speculates and any(mode.sampling["min_p"] for mode in model.in_every_mode):
        raise UsageError("SGLang can't speculate with min_p. Use no drafter, or set sampling.min_p to 0.")
    if launch.nodes > 1 or sides or launch.replicas != 1:
        for name in _OURS_TO_SET:
            if name in launch.args or any(name in side.args for side in sides):
                raise UsageError(f"{name} follows from server.launch's nodes, prefill and decode. Take it out of args.")
    if is_sized(spelled_out(launch.args)) and spread.shards % launch.nodes:
        raise UsageError(
            f"A server on {launch.nodes} nodes needs a tp_size, times pp_size, that is a multiple of {launch.nodes}, "
            f"and has {spread.shards}. tp_size counts the GPUs of all nodes together."
        )
    if launch.nodes > 1 and spread.replicas > 1:
        raise UsageError(
            "SGLang refuses dp_size across nodes. List more hosts in server.launch.ssh, or use attn_dp_size."
        )


def _side_args(launch: Launch, own: dict[str, Any]) -> dict[str, Any]:
    return spelled_out(launch.args) | spelled_out(own)


def _settled_flags(process: PlannedProcess) -> list[tuple[str, Any]]:
    """Without those that follow from the resolver's figures, which may change once the weights are there."""
    return sorted(flag for flag in process.flags.items() if process.origins.get(flag[0]) is not Origin.MEMORY)


def _gpus_left(process: PlannedProcess) -> int:
    return len(process.visible_gpus[first_gpu(process.flags) :: gpu_step(process.flags)])


def _with_dist_ports(process: PlannedProcess, name: str) -> PlannedProcess:
    """Nodes and DP attention talk through more ports. Left alone, SGLang would take some that nobody has reserved."""
    spread = layout(process.flags)
    if process.resolution and process.resolution.in_force:
        count = process.resolution.more_ports
    else:
        count = _DP_ATTENTION_PORTS if spread.attention_groups > 1 else int(spread.nodes > 1)
    if not count or "dist_init_addr" in process.flags:
        return process
    return replace(process, dist_port=name, ports=(*process.ports, name, *(f"{name}+{n}" for n in range(1, count))))


def _span(flags: dict[str, Any]) -> int:
    """How many GPUs a process takes or skips."""
    return layout(flags).on_this_host * gpu_step(flags)


def _side_by_side(processes: list[PlannedProcess]) -> list[PlannedProcess]:
    """Put each process on the GPUs after those of the process before it."""
    if processes[0].runtime.on_cpu or len(processes) == 1:
        return processes
    placed = []
    first = 0
    for process in processes:
        first = max(first, first_gpu(process.flags))
        placed.append(replace(process, flags=process.flags | {"base_gpu_id": first}))
        first += _span(process.flags)
    return placed


def _listed_for_the_router(side: PlannedProcess, ports: Ports) -> list[str]:
    url = f"http://{authority(reachable(side.bind), ports[side.ports[0]])}"
    return ["--prefill", url, str(ports[side.ports[1]])] if side.role == "prefill" else ["--decode", url]
