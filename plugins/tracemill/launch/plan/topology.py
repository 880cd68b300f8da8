"""From a recipe and what its hosts have to the processes that serve it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import Role
from tracemill.launch.agent.gpus import Gpu
from tracemill.launch.agent.network import authority, reachable
from tracemill.launch.agent.survey import Survey
from tracemill.launch.plan.flags import merged_flags, to_argv
from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.parallel import first_gpu, gpu_step, layout, spelled_out, taken, visible
from tracemill.launch.plan.runtime import Runtime, choose_runtime
from tracemill.launch.plan.sizing import Sizing, size_for
from tracemill.model.spec import OUTPUT_FLAGS, ModelSpec
from tracemill.recipe.launch import Launch

Ports = Mapping[str, int | str]  # by name

_LOOPBACK = "127.0.0.1"
_NODE_PORTS = ("nodes", *(f"nodes+{n}" for n in range(1, 7)))  # DP attention takes the six after the first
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
    "request_timeout_secs": 86400,
    "disable_retries": True,
    "disable_circuit_breaker": True,
    "disable_health_check": True,
    "worker_startup_check_interval": 1,
    "decode_policy": "round_robin",
}


@dataclass(frozen=True)
class PlannedProcess:
    """One process of a server."""

    role: Role
    survey: Survey  # of its host
    runtime: Runtime
    flags: dict[str, Any]  # without ports and paths, which are known only when it starts
    env: dict[str, str]
    bind: str  # the address on which it listens
    ports: tuple[str, ...]  # their names; it answers HTTP on the first
    host: int = 0  # its host's index in the group
    sizing: Sizing | None = None  # on a CPU
    identity: str = ""  # the same in all recipes that would start this same process

    @property
    def interpreter(self) -> Interpreter:
        return self.runtime.interpreter(self.env)

    @property
    def gpus(self) -> list[Gpu]:
        named = self.variable("CUDA_VISIBLE_DEVICES")
        if self.role == "router" or self.runtime.on_cpu or "MIG-" in (named or ""):
            return []
        return taken(self.flags, visible(self.survey.gpus, named))

    def variable(self, name: str) -> str | None:
        """An environment variable, as the process will see it."""
        return self.env.get(name, self.survey.variables.get(name))


# The processes behind one address. The first is the head, which answers there. The others start and stop with it.
PlannedServer = list[PlannedProcess]


@dataclass(frozen=True)
class Topology:
    """A recipe's launch, from which the servers on any group of hosts follow."""

    model: ModelSpec
    launch: Launch
    size: Footprint
    hang_timeout: float

    def plan_servers(self, hosts: Sequence[Survey]) -> list[PlannedServer]:
        """The servers on one host, or the one server that spans `launch.nodes` hosts."""
        launch = self.launch
        require_valid(self.model, launch)
        if launch.nodes > 1:
            return [self._identified([self._rank(rank, hosts) for rank in range(launch.nodes)])]
        if launch.prefill:
            return [self._identified(self._prefill_and_decode(hosts[0]))]
        return [self._identified([process], replica) for replica, process in enumerate(self._replicas(hosts[0]))]

    def argv(self, server: PlannedServer, process: PlannedProcess, ports: Ports, paths: Mapping[str, str]) -> list[str]:
        """`paths`: where the process's host has the model_path, and the tokenizer_path if that is another."""
        where = {"host": process.bind, "port": ports[process.ports[0]]}
        if process.role == "router":
            sides = [word for side in server[1:] for word in _listed_for_the_router(side, ports)]
            flags = process.flags | where | {"prometheus_host": _LOOPBACK, "prometheus_port": ports["metrics"]}
            return [process.runtime.python, "-m", "sglang_router.launch_router", *to_argv(flags), *sides]
        flags = {"model_path": paths["model_path"], "served_model_name": self.model.path, **process.flags, **paths}
        # SGLang's watchdog times the warm-up's steps too. The supervisor ends a hang, so it need never fire first.
        flags.setdefault("watchdog_timeout", math.ceil(max(self.launch.ready_timeout, 2 * self.hang_timeout)))
        if self.launch.nodes > 1:
            flags["dist_init_addr"] = authority(server[0].env["SGLANG_HOST_IP"], ports["nodes"])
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

    def _process(
        self, role: Role, host: Survey, args: dict[str, Any], ports: tuple[str, ...], sharers: int = 1
    ) -> PlannedProcess:
        """`sharers`: how many copies of SGLang share the host."""
        launch = self.launch
        runtime = choose_runtime(launch, host)
        flags = merged_flags(self.model, args)
        # The warm-up compiles kernels, which can take far longer than the 600 s that SGLang gives it.
        env = {"SGLANG_WARMUP_TIMEOUT": f"{launch.ready_timeout:g}", **runtime.env, **launch.env}
        bind = host.address if launch.slurm and launch.host == _LOOPBACK else launch.host
        sizing = None
        if runtime.on_cpu:
            machine = host.machine
            sizing = size_for(
                self.size,
                replace(machine, memory=machine.memory // sharers, cores=max(1, machine.cores // sharers)),
                model_context=self.model.context,
                asked=flags,
                threads=launch.env.get("OMP_NUM_THREADS"),
                first_dtype=self.model.first_dtype,
            )
            flags = {**runtime.flags, **sizing.flags, **flags}
            env["OMP_NUM_THREADS"] = sizing.threads
        return PlannedProcess(role, host, runtime, flags=flags, env=env, bind=bind, ports=ports, sizing=sizing)

    def _replicas(self, host: Survey) -> list[PlannedProcess]:
        args = self.launch.args
        alone = self._process("server", host, args, ports=("server",))
        count = self.launch.replicas
        if count == 1:
            return [alone]
        if count == "auto":
            seen = [] if alone.runtime.on_cpu else visible(host.gpus, alone.variable("CUDA_VISIBLE_DEVICES"))
            count = max(1, (len(seen) - first_gpu(args)) // _span(alone.flags))
        replica = self._process("server", host, args, ports=("server",), sharers=count)
        return _side_by_side([replica] * count)

    def _rank(self, rank: int, hosts: Sequence[Survey]) -> PlannedProcess:
        host = hosts[rank]
        args = self.launch.args | {"nnodes": len(hosts), "node_rank": rank}
        if rank == 0:
            process = self._process("server", host, args, ports=("server", *_NODE_PORTS))
        else:
            process = replace(self._process("rank", host, args, ports=(f"rank-{rank}",)), host=rank, bind=_LOOPBACK)
        env = process.env | self._network_variables(host)
        if process.runtime.on_cpu:  # else SGLang wants a NUMA node on this host for each rank of the whole server
            cores = [f"0-{host.machine.cores - 1}"] * layout(process.flags).shards
            env.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(cores))
        return replace(process, env=env)

    def _network_variables(self, host: Survey) -> dict[str, str]:
        """The ranks talk through the interface that the recipe names, or else the one at which the host was reached."""
        named = [self.launch.env.get(f"{library}_SOCKET_IFNAME", "").lstrip("=") for library in ("GLOO", "NCCL")]
        reached_at = [name for name, address in host.interfaces.items() if address == host.address]
        for name in named + reached_at:
            if name in host.interfaces:
                return {"SGLANG_HOST_IP": host.interfaces[name], "GLOO_SOCKET_IFNAME": name}
        return {"SGLANG_HOST_IP": host.address}

    def _prefill_and_decode(self, host: Survey) -> PlannedServer:
        launch = self.launch
        assert launch.prefill and launch.decode
        count = launch.prefill.replicas + launch.decode.replicas

        def side(role: Role, own_args: dict[str, Any], ports: tuple[str, ...]) -> PlannedProcess:
            defaults: dict[str, Any] = {"disaggregation_mode": role, **_BEHIND_A_ROUTER}
            if choose_runtime(launch, host).on_cpu:
                defaults |= _TRANSFER_ON_A_CPU[role]
            return self._process(role, host, defaults | _side_args(launch, own_args), ports, sharers=count)

        sides = []
        for n in range(launch.prefill.replicas):
            sides.append(side("prefill", launch.prefill.args, ports=(f"prefill-{n}", f"bootstrap-{n}")))
        for n in range(launch.decode.replicas):
            sides.append(side("decode", launch.decode.args, ports=(f"decode-{n}",)))
        flags = _ROUTER | {"worker_startup_timeout_secs": math.ceil(launch.ready_timeout)}
        # The router needs none of the CPU runtime's shims, and starts seconds sooner without them.
        router = replace(sides[0], role="router", flags=flags, env=dict(launch.env), ports=("router", "metrics"))
        return [router, *_side_by_side(sides)]

    def _identified(self, server: PlannedServer, replica: int = 0) -> PlannedServer:
        """Recipes that would start the same server share one. Prompts arrive as ids, so the template plays no part."""
        launch = self.launch
        model = [self.model.parts[name] for name in ("weights", "config", "tokenizer")]
        where = [self.model.path, launch.model_path, launch.host, launch.port, replica]
        processes = [
            [each.runtime.identity, sorted(each.flags.items()), each.ports, each.env.get("SGLANG_HOST_IP")]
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
    if launch.nodes > 1 or sides or launch.replicas != 1:
        for name in _OURS_TO_SET:
            if name in launch.args or any(name in side.args for side in sides):
                raise UsageError(f"{name} follows from server.launch's nodes, prefill and decode. Take it out of args.")
    if spread.shards % launch.nodes:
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


def _span(flags: dict[str, Any]) -> int:
    """How many GPUs a process takes or skips."""
    return layout(flags).on_this_host * gpu_step(flags)


def _side_by_side(processes: list[PlannedProcess]) -> list[PlannedProcess]:
    """Put each process on the GPUs after those of the process before it."""
    if processes[0].runtime.on_cpu:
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
    return [f"--{side.role}", url, *(str(ports[name]) for name in side.ports[1:])]
