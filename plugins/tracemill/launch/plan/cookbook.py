"""Which of the launch commands that SGLang ships suit a launch, and what may be taken from one unasked."""

import math
import re
from dataclasses import dataclass
from typing import Any

from tracemill.launch.plan.answers import ShippedCommand
from tracemill.launch.plan.flags import REFUSED
from tracemill.launch.plan.parallel import number, spelled_out
from tracemill.model.spec import OUTPUT_FLAGS

CHANGES_OUTPUT = "change the output"
_MODES = ("high-throughput", "high-concurrency", None, "balanced")  # the best first; any other comes after them
_OURS = (*(set(REFUSED) - {"trust_remote_code"}), "served_model_name", "watchdog_timeout", "sglang_warmup_timeout")
# Patterns, since each release of SGLang adds such flags. They match the names of variables too, in lower case.
_WITHHELD = {
    "speculate": r"^speculative_|_spec$|eagle|_verify_backend$|^linear_replayssm_",
    CHANGES_OUTPUT: "|".join(
        [
            *(f"^{name}$" for name in OUTPUT_FLAGS),
            r"_dtype$|_precision$|^enable_.*(fp4|fp8|quant|watermark|bounded_replay)|stochastic_rounding|philox",
            r"^enforce_shared_experts_fusion$|^uocr_|^preferred_sampling_params$|^random_seed$|_longer_context_len$",
            r"_fp8_moe_bound$|_a\dw\d$",
        ]
    ),
    "open a port or need another service": r"_port$|^hicache_storage_|^mooncake_|^mc_ms_",
    "take hundreds of GB of the host's memory": r"hicache_|^enable_hierarchical_cache$",
    "run the model's or a client's code": r"^trust_remote_code$|^enable_custom_logit_processor$",
    "leave the compiling of kernels to the first replies, which looks like a hang": r"^skip_server_warmup$",
}
_CUTS_REPLIES = "cut long prompts or replies"
_FOLLOW_TP = ("tp_size", "ep_size", "attn_dp_size", "dcp_size", "shared_experts_tp_size")


@dataclass(frozen=True)
class Adapted:
    """A shipped command, split into what a launch takes from it and what it only names as options."""

    shipped: ShippedCommand
    flags: dict[str, Any]
    env: dict[str, str]
    withheld: dict[str, dict[str, Any]]  # flags and variables, by what they would do

    @property
    def title(self) -> str:
        kind = "verified" if self.shipped.verified else "unverified"
        return " ".join(filter(None, ["SGLang's", kind, self.shipped.mode, "command"]))


def ranked(commands: list[ShippedCommand], *, most_gpus: int, tp_size: int | None) -> list[ShippedCommand]:
    """The best first. With the recipe's own `tp_size`, a command for another number of GPUs still names the kernels."""

    def rank(command: ShippedCommand) -> tuple[bool, bool, int, int]:
        mode = _MODES.index(command.mode) if command.mode in _MODES else len(_MODES)
        return not command.verified, tp_size not in (None, command.gpus), mode, -command.gpus

    return sorted((command for command in commands if tp_size or command.gpus <= most_gpus), key=rank)


def adapted(command: ShippedCommand, *, tp_size: int | None, context: int | None, reply_tokens: int) -> Adapted:
    """`context` is the model's own."""
    flags = {"tp_size": 1} | _flags_of(command.argv)
    if tp_size:
        flags |= {name: tp_size for name in _FOLLOW_TP if number(flags, name) == command.gpus > 1}
    withheld: dict[str, dict[str, Any]] = {}

    def withhold(name: str, effect: str) -> None:
        if name in flags:
            withheld.setdefault(effect, {})[name] = flags.pop(name)

    if context and number(flags, "context_length") > context:
        withhold("context_length", CHANGES_OUTPUT)
    for name in ("context_length", "max_total_tokens"):
        if number(flags, name) < min(2 * reply_tokens, context or math.inf):
            withhold(name, _CUTS_REPLIES)
    if flags.get("mamba_ssm_dtype", command.env.get("SGLANG_MAMBA_SSM_DTYPE", "float32")) != "float32":
        withhold("max_mamba_cache_size", "need the memory that its smaller number type saves")

    def allowed(values: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in values.items():
            if effect := _effect_of(name):
                withheld.setdefault(effect, {})[name] = value
            elif name.lower() not in _OURS:
                kept[name] = value
        return kept

    return Adapted(command, allowed(flags), allowed(command.env), withheld)


def _effect_of(name: str) -> str | None:
    """What a flag or a variable would do that nobody should get unasked."""
    return next((effect for effect, pattern in _WITHHELD.items() if re.search(pattern, name.lower())), None)


def _flags_of(argv: list[str]) -> dict[str, Any]:
    groups: dict[str, list[str]] = {}
    values: list[str] = []
    for word in argv:
        if word.startswith("--"):
            name, _, value = word.removeprefix("--").partition("=")
            values = groups[name.replace("-", "_")] = [value] if value else []
        else:
            values.append(word)
    return spelled_out({name: words[0] if len(words) == 1 else words or True for name, words in groups.items()})
