"""Whether a server would start, and how many replies it would hold, known before any download."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracemill.launch.agent.survey import SKIP_MEMORY_CHECK
from tracemill.launch.plan.cookbook import CHANGES_OUTPUT
from tracemill.launch.plan.flags import flag_problem
from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.memory import Memory, is_roomy, memory_of, tp_sizes, weights_per_gpu
from tracemill.launch.plan.parallel import first_gpu, layout, number
from tracemill.launch.plan.process import Origin, PlannedProcess
from tracemill.launch.plan.sizing import Sizing, size_for
from tracemill.model.spec import ModelSpec
from tracemill.wording import counted

_FEW_REPLIES = 8  # of full length. Most replies are far shorter, so more run at once.
_USUAL_FRACTION = 0.85


@dataclass(frozen=True)
class Demand:
    """What a server has to hold."""

    model: ModelSpec
    size: Footprint
    reply_tokens: int  # the most that the recipe allows


@dataclass
class Fit:
    """Whole sentences. With any problem, the launch is refused."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    has_wrong_flag: bool = False
    lacks_memory: bool = False


def assess(demand: Demand, process: PlannedProcess, group: Sequence[PlannedProcess] = ()) -> Fit:
    """How one process fits its host. `group` has all the processes of its host group, itself included."""
    answer = process.resolution
    program = "sglang-router" if process.role == "router" else "SGLang"
    if answer and (problem := flag_problem(process.flags, answer, program)):
        return Fit(problems=[problem], has_wrong_flag=True)
    if process.role == "router":
        return Fit()
    if answer and answer.refusal:
        return Fit(problems=[f"SGLang {answer.version} would refuse to start: {answer.refusal}"])
    on_its_host = [other for other in group if other.host == process.host and other.role != "router"] or [process]
    fit = _on_cpu(demand, process) if process.runtime.on_cpu else _on_gpus(demand, process, len(on_its_host))
    fit.warnings += process.passed_over
    if answer and answer.unresolved:
        fit.warnings.append(f"SGLang's resolver broke down, so the KV pool is not checked ({answer.unresolved}).")
    if not fit.problems and (idle := _idle_gpus(on_its_host)):
        fit.warnings.append(idle)
    return fit


def _on_cpu(demand: Demand, process: PlannedProcess) -> Fit:
    model, size = demand.model, demand.size
    runtime = process.runtime
    sizing = process.sizing
    assert sizing
    chosen = f"SGLang runs on the CPU, because {runtime.why_cpu}."
    fit = Fit(notes=[chosen])
    if runtime.python == process.survey.cpu_python and process.survey.cpu_unsupported:
        return Fit(problems=[f"{chosen} {process.survey.cpu_unsupported}"])
    needs = (
        f"{model.path} needs about {sizing.needed / 1e9:.1f} GB of memory in {sizing.flags['dtype']}, "
        f"and this host allows {sizing.machine.memory / 1e9:.1f} GB."
    )
    if sizing.least > sizing.machine.memory:
        _refuse(fit, f"{needs} {chosen} {_cpu_advice(model, size, sizing)}", process)
        return fit
    fit.notes.append(sizing.summary)
    if sizing.tight:
        fit.warnings.append(f"{needs} That leaves little for anything else, so the server may be killed.")
    if sizing.slow:
        fit.warnings.append("This processor has no bfloat16 instructions, so 16-bit numbers are slower than float32.")
    return fit


def _cpu_advice(model: ModelSpec, size: Footprint, too_large: Sizing) -> str:
    left_to_us = size_for(size, too_large.machine, model_context=model.context, asked={})
    if left_to_us.least > too_large.machine.memory:
        return "Run it on a GPU host, or attach to a server with server.urls."
    dtype = left_to_us.flags["dtype"]
    if too_large.flags["dtype"] == model.first_traits.get("dtype") != dtype:
        return f"The data set began in that type. A new one, under another `name`, fits in {dtype}."
    return f"It fits in {dtype}: take dtype and the parallel sizes out of server.launch.args."


def _on_gpus(demand: Demand, process: PlannedProcess, sharers: int) -> Fit:
    """`sharers`: how many processes the host's GPUs are split among."""

    def unchecked(why: str) -> Fit:
        return Fit(notes=[f"Whether the weights fit the GPUs is not checked, because {why}."])

    flags = process.flags
    if flags.get("device") == "cpu":
        return unchecked("server.launch.args.device is cpu")
    if process.survey.no_gpu:
        return unchecked(process.survey.no_gpu.why)
    if "MIG-" in (process.variable("CUDA_VISIBLE_DEVICES") or ""):
        return unchecked("CUDA_VISIBLE_DEVICES names a MIG slice")
    wanted = layout(flags).on_this_host
    if len(process.gpus) < wanted:
        visible = counted(len(process.visible_gpus), "is visible", "are visible")
        needs = f"The launch flags need {counted(first_gpu(flags) + wanted, 'GPU')}, and {visible}."
        return Fit(problems=[f"{needs} Lower tp_size or the replicas, or check CUDA_VISIBLE_DEVICES."])
    if memory := memory_of(demand.size, process):
        return _against_memory(demand, process, memory, sharers)
    return unchecked("their memory is not known" if demand.size.stored_bytes else "this host doesn't see the weights")


def _idle_gpus(on_one_host: list[PlannedProcess]) -> str | None:
    """A warning if these processes leave some of the visible GPUs idle."""
    first = on_one_host[0]
    seen = len(first.visible_gpus)
    taken = sum(len(process.gpus) for process in on_one_host)
    if taken == seen or Origin.RECIPE in (first.origins.get("base_gpu_id"), first.origins.get("gpu_id_step")):
        return None  # a user who places a server on certain GPUs has thought about the others
    subject = "The server takes" if len(on_one_host) == 1 else "The servers take"
    copies = seen // len(first.gpus)
    if first.role == "server" and layout(first.flags).nodes == 1 and copies > len(on_one_host):
        more = f"With server.launch.replicas: auto, {copies} servers would take {copies * len(first.gpus)}."
    else:
        more = "To use more, change tp_size or the replicas."
    keep = "To keep the others free, name these in CUDA_VISIBLE_DEVICES."
    return f"{subject} {taken} of the {seen} visible GPUs. {more} {keep}"


def _against_memory(demand: Demand, process: PlannedProcess, memory: Memory, sharers: int) -> Fit:
    gpu = f"{process.role} GPU" if process.role in ("prefill", "decode") else "GPU"
    facts = f"The weights of {demand.model.path} take about {memory.weights / 1e9:.1f} GB on each {gpu}, of "
    facts += f"{memory.total / 1e9:.1f} GB"
    if memory.fraction < 1:
        facts += f", and mem_fraction_static {memory.fraction:.3g} allows {memory.allowed / 1e9:.1f} GB"
    facts += "."
    if memory.pool is None:
        replies = _FEW_REPLIES if memory.weights < memory.allowed else 0
    else:
        replies, pool = _replies_at_once(demand, process, memory.pool)
        facts += f" {pool}"
    if replies >= _FEW_REPLIES or (replies and process.role == "prefill"):
        return Fit(notes=[facts])
    if memory.unknown_saving:
        return Fit(warnings=[f"{facts} That leaves out what {memory.unknown_saving} keeps off the GPUs."])
    if memory.pool and memory.pool == number(process.flags, "max_total_tokens"):
        advice = "Raise max_total_tokens in server.launch.args."
    elif not replies and _is_as_verified(process):
        return Fit(warnings=[f"{facts} SGLang has verified these flags, so that estimate is likely too low."])
    else:
        advice = _gpu_advice(demand.size, process, memory, sharers)
    if replies:
        return Fit(warnings=[f"{facts} So few will leave the GPUs waiting. {advice}"])
    if memory.pool:
        advice += " Or lower sampling.max_new_tokens."
    fit = Fit()
    _refuse(fit, f"{facts} {advice}", process)
    return fit


def _replies_at_once(demand: Demand, process: PlannedProcess, pool: int) -> tuple[int, str]:
    """How many replies of full length a pool holds, as a number and in a sentence."""
    assert process.resolution
    length = min(demand.reply_tokens, process.resolution.context)
    spread = layout(process.flags)
    pools = spread.attention_groups * spread.replicas
    replies = pool // length * pools
    size = f"about {int(float(f'{pool:.3g}')):,} tokens"
    leaves = f"That leaves a KV pool of {size}" if pools == 1 else f"That leaves {pools} KV pools of {size} each"
    if not replies:
        return 0, f"{leaves}, and not one reply of {length:,} tokens fits."
    sentence = f"{leaves}, for {counted(replies, 'reply')} of {length:,} tokens at once."
    slots = int(number(process.in_force, "max_running_requests")) * spread.replicas
    if 0 < slots < replies:
        sentence += f" max_running_requests lets {slots:,} run."
    return replies, sentence


def _is_as_verified(process: PlannedProcess) -> bool:
    """Whether SGLang's makers have run these weights on these GPUs, with no less memory to spare."""
    command = process.command
    if command is None or not command.shipped.verified or command.shipped.gpus != layout(process.flags).shards:
        return False
    shrinking = command.withheld.get(CHANGES_OUTPUT, {}).keys() & {"quantization", "kv_cache_dtype", "mamba_ssm_dtype"}
    in_force = process.in_force
    lacking = [name for name in shrinking if in_force.get(name) != command.withheld[CHANGES_OUTPUT][name]]
    return not lacking and process.origins.get("mem_fraction_static") is not Origin.RECIPE


def _gpu_advice(size: Footprint, process: PlannedProcess, memory: Memory, sharers: int) -> str:
    flags = process.flags
    spread = layout(flags)
    seen = len(process.visible_gpus) * spread.nodes
    is_held_back = max(memory.weights / memory.total, memory.fraction) < _USUAL_FRACTION
    if is_held_back and process.origins.get("mem_fraction_static") is Origin.RECIPE:
        return "Raise mem_fraction_static in server.launch.args, or take it out."
    larger = [tp for tp in tp_sizes(size, flags) if tp > spread.tp]
    possible = [tp for tp in larger if tp * spread.pp * spread.replicas <= seen]
    with_room = [tp for tp in larger if is_roomy(size, flags | {"tp_size": tp}, memory.total)]
    holding = [tp for tp in possible if weights_per_gpu(size, flags | {"tp_size": tp}) < memory.allowed]
    if holding:
        tp = next((tp for tp in holding if tp in with_room), holding[-1])
        fewer = ", and run fewer servers on the host" if tp * spread.pp * spread.replicas * sharers > seen else ""
        return f"Set tp_size: {tp} in server.launch.args{fewer}."
    if spread.attention_groups > 1:
        return "DP attention takes much memory, so set attn_dp_size: 1 in server.launch.args."
    if with_room:
        needs = f"With room to work, it needs tp_size: {with_room[0]}, and so more GPUs than the {seen} visible."
        return f"{needs} Use more or larger GPUs, or a quantized model."
    return "No tp_size that divides its attention heads is enough. Use pp_size, larger GPUs or a quantized model."


def _refuse(fit: Fit, why: str, process: PlannedProcess) -> None:
    """The user can overrule this: the figures are estimates, and SGLang keeps parts of some models off the GPUs."""
    if process.variable(SKIP_MEMORY_CHECK) == "1":
        fit.warnings.append(why)
    else:
        fit.problems.append(f"{why} If this estimate is wrong, set {SKIP_MEMORY_CHECK}=1.")
        fit.lacks_memory = True
