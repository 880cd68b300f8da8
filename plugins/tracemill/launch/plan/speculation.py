"""The flags of a server that speculates, with the recipe's drafter or by its own flags."""

from dataclasses import replace
from typing import Any

from tracemill.errors import UsageError
from tracemill.launch.agent import cpu
from tracemill.launch.plan.parallel import number
from tracemill.launch.plan.process import Origin, PlannedProcess
from tracemill.model.drafting import DrafterSpec

_SLOTS = 128  # where SGLang would allow 48
_STEP_BY_STEP = ("EAGLE", "EAGLE3", "STANDALONE")  # the other kinds draft a block at once
_STEPS = 3


def speculating(process: PlannedProcess, drafter: DrafterSpec | None, concurrency: int | None) -> PlannedProcess:
    if drafter:
        process = process.with_defaults(Origin.DRAFTER, drafter.flags)
        process = process.with_defaults(Origin.OURS, chain_flags(process.flags))
    flags = process.flags
    if not flags.get("speculative_algorithm"):
        return process
    if not process.runtime.on_cpu:
        return process.with_defaults(Origin.OURS, {"max_running_requests": concurrency or _SLOTS})
    if process.runtime.python != process.survey.cpu_python:  # our shim fits only the release that we install
        return process
    if flags["speculative_algorithm"] not in _STEP_BY_STEP or flags.get("speculative_eagle_topk") != 1:
        raise UsageError(
            f"On a CPU, SGLang speculates only with {', '.join(_STEP_BY_STEP)}, and with speculative_eagle_topk: 1. "
            "Change the drafter or server.launch.args, or use a GPU."
        )
    return replace(process, env=cpu.SPECULATION | process.env)


def chain_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """One chain of drafts for each step. For a Llama, SGLang would draft a tree, which is meant for a low load."""
    if flags["speculative_algorithm"] not in _STEP_BY_STEP or flags.get("speculative_adaptive"):
        return {}
    drafts = int(number(flags, "speculative_num_draft_tokens")) - 1
    steps = int(number(flags, "speculative_num_steps")) or (drafts if drafts > 0 else _STEPS)
    return {"speculative_num_steps": steps, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": steps + 1}
