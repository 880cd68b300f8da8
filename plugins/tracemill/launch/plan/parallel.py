"""How the launch flags spread a model over devices."""

from dataclasses import dataclass
from typing import Any

from tracemill.errors import UsageError
from tracemill.launch.agent.gpus import Gpu

# We pass on each flag's first spelling. SGLang takes `tp` and `dp` only as abbreviations, which are refused.
_SPELLINGS = (
    ("tp_size", "tp", "tensor_parallel_size"),
    ("pp_size", "pp", "pipeline_parallel_size"),
    ("dp_size", "dp", "data_parallel_size"),
    ("ep_size", "ep", "expert_parallel_size"),
    ("attn_dp_size", "attention_data_parallel_size"),
)
_FIRST_SPELLING = {name: names[0] for names in _SPELLINGS for name in names}


def spelled_out(args: dict[str, Any]) -> dict[str, Any]:
    """The flags with each parallel size under one name, so that one layer of flags can go over another."""
    for names in _SPELLINGS:
        given = [name for name in names if name in args]
        if any(args[name] != args[given[0]] for name in given):
            raise UsageError(f"server.launch.args: {' and '.join(given)} are the same flag. Keep one of them.")
    return {_FIRST_SPELLING.get(name, name): value for name, value in args.items()}


def number(flags: dict[str, Any], name: str, default: float = 0) -> float:
    try:
        return float(flags.get(name) or default)
    except (TypeError, ValueError):
        raise UsageError(f"server.launch.args.{name} is {flags[name]!r}. Give it a number.") from None


def is_sized(flags: dict[str, Any]) -> bool:
    """Whether the flags say over how many devices the weights are spread."""
    return bool(flags.get("tp_size") or flags.get("pp_size"))


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    replicas: int
    nodes: int
    attention_groups: int  # each kind of group has to divide `tp`
    expert_groups: int

    @property
    def shards(self) -> int:
        """The devices that share one copy of the weights."""
        return self.tp * self.pp

    @property
    def on_this_host(self) -> int:
        return max(1, self.shards * self.replicas // self.nodes)


def layout(flags: dict[str, Any]) -> Layout:
    flags = spelled_out(flags)

    def size(name: str) -> int:
        return max(1, int(number(flags, name)))

    tp, pp, dp, ep, attention_groups = (size(names[0]) for names in _SPELLINGS)
    replicas = dp
    if flags.get("enable_dp_attention"):  # before SGLang 1.0, this made dp_size mean what attn_dp_size does now
        replicas = 1
        attention_groups = dp
    return Layout(tp, pp, replicas, nodes=size("nnodes"), attention_groups=attention_groups, expert_groups=ep)


def visible(gpus: list[Gpu], named: str | None) -> list[Gpu]:
    """The GPUs that a process sees with this CUDA_VISIBLE_DEVICES."""
    if named is None:
        return gpus
    names = [name.strip() for name in named.split(",") if name.strip()]
    return [gpu for name in names for gpu in gpus if name == gpu.index or gpu.uuid.startswith(name)]


def taken(flags: dict[str, Any], gpus: list[Gpu]) -> list[Gpu]:
    """Those of the visible GPUs that SGLang takes with these flags, as far as there are enough."""
    return gpus[first_gpu(flags) :: gpu_step(flags)][: layout(flags).on_this_host]


def first_gpu(flags: dict[str, Any]) -> int:
    return int(number(flags, "base_gpu_id"))


def gpu_step(flags: dict[str, Any]) -> int:
    return int(number(flags, "gpu_id_step", default=1))
