"""How a GPU's memory is shared between the weights, the KV pool and all else, estimated before any download."""

from dataclasses import dataclass
from typing import Any

from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.parallel import layout, number
from tracemill.launch.plan.process import PlannedProcess

_GIB = 2**30
_ROOMY = 0.6  # of a GPU. Weights within that share leave a large pool.
_CROWDED = 0.75  # of what mem_fraction_static allows
# Some layers are copied to every GPU. Public logs have Kimi-K2.5 at 4 to 6% over its share, on 8.
_UNEVEN_SPLIT = 1.05
_CONTEXT_BYTES, _NCCL_BYTES = _GIB // 2, 3 * _GIB // 2  # gone before SGLang measures the memory that it divides
# With prefill steps of this size, SGLang's own rule keeps no more than this back for a model that reads only text.
_SMALL_PREFILL = 2048
_MOST_RESERVE, _RESERVED_SHARE = 10 * _GIB, 0.18
# With one of these, a part of the weights that we can't work out stays off the GPUs.
_UNKNOWN_SAVINGS = ("offload_group_size", "kt_weight_path", "ple_offload_embedding", "engram_config")
_TP_SIZES = tuple(2**power for power in range(8))  # the padded vocabulary and the MLP have to divide too


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU."""

    total: int
    fraction: float  # 1 if neither the flags nor SGLang's resolver tell
    allowed: float  # for the weights and the pool together
    weights: float
    unknown_saving: str | None  # a flag that makes `weights` too large
    pool: int | None  # in tokens. Each group of DP attention has one.


def memory_of(size: Footprint, process: PlannedProcess) -> Memory | None:
    """None if the GPUs' memory or the weights' size is not known."""
    total = min((gpu.total_mib for gpu in process.gpus), default=0) << 20
    if not total or not size.stored_bytes:
        return None
    flags = process.in_force
    fraction = number(flags, "mem_fraction_static", default=1)
    allowed = (total - _CONTEXT_BYTES - (_NCCL_BYTES if layout(process.flags).shards > 1 else 0)) * fraction
    weights = weights_per_gpu(size, process.flags)
    pool = None
    if process.resolution and process.resolution.token_bytes:
        spread = layout(process.flags)
        token_bytes = process.resolution.token_bytes + size.drafter_token_bytes(spread.tp // spread.attention_groups)
        pool = int(max(0, allowed - weights) / token_bytes)
        pool = min(pool, flags.get("max_total_tokens") or pool)
    saving = next((name for name in _UNKNOWN_SAVINGS if flags.get(name) not in (None, False, -1)), None)
    return Memory(total, fraction, allowed, weights, unknown_saving=saving, pool=pool)


def weights_per_gpu(size: Footprint, flags: dict[str, Any]) -> float:
    spread = layout(flags)
    weights: float = size.weights(flags.get("dtype"), flags.get("quantization") or flags.get("modelopt_quant"))
    if spread.tp > 1:
        weights = weights * _UNEVEN_SPLIT + size.attention_bytes * (spread.attention_groups - 1)
    return max(0, weights / spread.shards - number(flags, "cpu_offload_gb") * _GIB)


def is_roomy(size: Footprint, flags: dict[str, Any], gpu_bytes: int) -> bool:
    return weights_per_gpu(size, flags) <= _ROOMY * gpu_bytes


def tp_sizes(size: Footprint, flags: dict[str, Any]) -> list[int]:
    """Those with which SGLang can split the model, given the other flags."""
    spread = layout(flags)
    divisors = (spread.attention_groups, spread.expert_groups)
    whole = [tp for tp in _TP_SIZES if not any(tp % each for each in divisors) and not tp * spread.pp % spread.nodes]
    return [tp for tp in whole if size.splits_over(tp // spread.attention_groups)]


def for_a_larger_pool(memory: Memory, flags: dict[str, Any]) -> dict[str, Any]:
    """Flags for weights that crowd the pool. SGLang keeps memory back for images and large prefill steps."""
    if memory.weights <= _CROWDED * memory.allowed or memory.unknown_saving:
        return {}
    is_taken = flags.keys() & {"mem_fraction_static", "chunked_prefill_size"}
    if is_taken or layout(flags).attention_groups > 1:  # whose graphs need far more
        return {}
    fraction = round(1 - min(_MOST_RESERVE / memory.total, _RESERVED_SHARE), 3)
    if fraction <= memory.fraction:
        return {}
    return {"mem_fraction_static": fraction, "chunked_prefill_size": _SMALL_PREFILL}
