"""Chooses the flags that a recipe leaves open on GPUs. SGLang's resolver judges each try."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tracemill.dataset.makers import traits_of
from tracemill.dataset.sessions import ServerInfo
from tracemill.launch.plan.answers import Resolution, ShippedCommand
from tracemill.launch.plan.cookbook import adapted, ranked
from tracemill.launch.plan.fit import Demand, assess
from tracemill.launch.plan.memory import for_a_larger_pool, is_roomy, memory_of, tp_sizes
from tracemill.launch.plan.parallel import is_sized, layout
from tracemill.launch.plan.process import Origin, PlannedProcess

Resolve = Callable[[PlannedProcess], Resolution | None]

_MOST_COMMANDS = 3  # each try takes SGLang some seconds


@dataclass(frozen=True)
class Chooser:
    demand: Demand
    resolve: Resolve

    def choose(self, process: PlannedProcess, commands: list[ShippedCommand], gpus: int) -> PlannedProcess:
        """The best of SGLang's commands that works, or else our own sizes. It may take `gpus` on each of its hosts."""
        spread = layout(process.flags)
        most_gpus = gpus * spread.nodes // spread.replicas
        plain = self._as_the_data_set_began(self._sized(process, most_gpus))
        if plain.resolution and plain.resolution.error:
            return plain
        kept = {name: plain.flags[name] for name, origin in plain.origins.items() if origin is Origin.DATA_SET}
        process = process.with_defaults(Origin.DATA_SET, kept)
        tp_size = layout(plain.flags).tp if is_sized(process.flags) or spread.nodes > 1 else None
        passed_over: list[str] = []
        for command in ranked(commands, most_gpus=most_gpus, tp_size=tp_size)[:_MOST_COMMANDS]:
            tried = self._from_command(process, command, tp_size)
            why_not = " ".join(assess(self.demand, tried).problems) or _other_numbers(tried, plain)
            if not why_not:
                return replace(tried, passed_over=tuple(passed_over))
            assert tried.command
            passed_over.append(f"{tried.command.title} is passed over. {why_not}")
        return replace(self._fitted(process, plain, most_gpus), passed_over=tuple(passed_over))

    def resolved(self, process: PlannedProcess) -> PlannedProcess:
        return replace(process, resolution=self.resolve(process))

    def _from_command(self, process: PlannedProcess, shipped: ShippedCommand, tp_size: int | None) -> PlannedProcess:
        demand = self.demand
        command = adapted(shipped, tp_size=tp_size, context=demand.model.context, reply_tokens=demand.reply_tokens)
        flags = command.flags | ({"tp_size": tp_size} if tp_size else {})
        process = process.with_defaults(Origin.COOKBOOK, flags)
        return self.resolved(replace(process, command=command, env=command.env | process.env))

    def _sizes(self, process: PlannedProcess, most_gpus: int) -> list[int]:
        """The values of tp_size to try: from the smallest that leaves room, or else only the largest."""
        if is_sized(process.flags):
            return []
        size = self.demand.size
        valid = tp_sizes(size, process.flags) or [layout(process.flags).nodes]
        possible = [tp for tp in valid if tp <= most_gpus] or valid[:1]
        if layout(process.flags).nodes > 1:  # nobody adds a node to leave GPUs idle
            return possible[-1:]
        if not self.demand.model.cookbook:  # its first server took one GPU, and a split rounds in other ways
            return possible
        gpu_bytes = min((gpu.total_mib for gpu in process.visible_gpus), default=0) << 20
        roomy = [tp for tp in possible if is_roomy(size, process.flags | {"tp_size": tp}, gpu_bytes)]
        return roomy or possible[-1:]

    def _sized(self, process: PlannedProcess, most_gpus: int) -> PlannedProcess:
        first = self._sizes(process, most_gpus)[:1]
        return self.resolved(_with_tp(process, *first) if first else process)

    def _fitted(self, process: PlannedProcess, plain: PlannedProcess, most_gpus: int) -> PlannedProcess:
        """`plain` has the first size. Larger ones are tried for as long as no reply fits."""
        fitted = self._with_a_larger_pool(plain)
        for tp in self._sizes(process, most_gpus)[1:]:
            if not assess(self.demand, fitted).lacks_memory:
                break
            fitted = self._with_a_larger_pool(self.resolved(_with_tp(process, tp)))
        return fitted

    def _with_a_larger_pool(self, process: PlannedProcess) -> PlannedProcess:
        memory = memory_of(self.demand.size, process)
        if memory and memory.pool is not None and (flags := for_a_larger_pool(memory, process.flags)):
            return self.resolved(process.with_defaults(Origin.MEMORY, flags))
        return process

    def _as_the_data_set_began(self, process: PlannedProcess) -> PlannedProcess:
        """For some models, SGLang's default type of the KV cache depends on the kind of GPU."""
        model = self.demand.model
        began = model.first_traits.get("kv_cache_dtype")
        now = traits_of(ServerInfo("sglang", (), flags=process.in_force), model).get("kv_cache_dtype")
        if not began or not now or began == now:
            return process
        kind = model.first_traits["dtype"] if began == "auto" else began
        kept = self.resolved(process.with_defaults(Origin.DATA_SET, {"kv_cache_dtype": kind}))
        return kept if kept.resolution and kept.resolution.in_force else process


def _with_tp(process: PlannedProcess, tp: int) -> PlannedProcess:
    return process.with_defaults(Origin.OURS, {"tp_size": tp}) if tp > 1 else process


def _other_numbers(tried: PlannedProcess, plain: PlannedProcess) -> str | None:
    """A command's kernels can make SGLang choose another number type, though no flag names it."""
    if not (tried.resolution and plain.resolution and plain.resolution.in_force):
        return None
    if tried.resolution.unresolved:
        return f"With it, SGLang's resolver breaks down ({tried.resolution.unresolved})."
    for name, usual in plain.resolution.in_force.items():
        value = tried.resolution.in_force.get(name, usual)
        if value != usual and name.endswith(("dtype", "precision")):
            return f"With it, SGLang would set {name} to {value}, which changes the output."
    return None
