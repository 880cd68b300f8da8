"""What SGLang's log tells: how far a start has come, and why a server failed."""

from __future__ import annotations

import re
import time
from pathlib import Path

from tracemill.launch.agent.folder import tail

_LINES = 2000  # each rank writes its own traceback
_STALL_SECONDS = 120
_STARTING_NCCL = "starting NCCL"
_NCCL_HANGS = (
    "NCCL hangs, as it often does between PCIe GPUs when the host has IOMMU or ACS on. Set NCCL_P2P_DISABLE=1 in "
    "server.launch.env"
)
_NEW_START = r"server_args=|^tracemill: .*restarting it"
# A line that begins or continues a stage, and that stage.
_STAGES = (
    (r"Init (parallel|torch distributed) begin", "connecting its ranks"),
    (r"sglang is using nccl", _STARTING_NCCL),
    (r"Init (parallel|torch distributed) ends", "preparing the model"),
    (r"Load weight begin|[Ll]oading (\w+ checkpoint )?shards|Loading safetensors", "loading weights"),
    (r"Load weight end|KV Cache is allocated", "allocating the KV cache"),
    (r"DeepGEMM (JIT|warmup)|Running FlashInfer autotune|Compiling num tokens", "compiling kernels"),
    (r"Capture .*graph begin|Capturing (batches|prefill|num tokens)", "capturing graphs"),
    (r"Uvicorn running|Application startup complete", "warming up"),
)
_AT_WORK = r"fired up|(Prefill|Decode) batch"
_FATAL = r"hit an exception|Initialization failed"
_EXCEPTION = re.compile(
    r"^  File .*\n(?: .*\n)*([A-Za-z_][\w.]*(?::.*)?)$"  # what ends a traceback
    r"|^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .*)"
    r"|(Subprocess .* crashed with exit code -?\d+|\w+ watchdog timeout)",
    re.M,
)
_CAUSES = (
    (
        r"leave no GPU memory|Not enough memory",
        "the weights leave no memory for the KV cache. Raise mem_fraction_static or tp_size in server.launch.args",
    ),
    (r"out of memory|OutOfMemory", "out of memory. Raise tp_size, or lower mem_fraction_static"),
    (r"No module named|ImportError", "a package is missing from SGLang's environment. Install it there"),
    (r"[Aa]ddress already in use", "a port that SGLang needs is taken. Stop what holds it"),
    (r"No space left", "the disk is full. Free some space"),
    (r"trust_remote_code=True", "the model needs its own code. Set model.trust_remote_code: true"),
    (r"No such file.*\b(ninja|nvcc)'", "SGLang compiles kernels, and lacks ninja or nvcc. Install them for it"),
    (r"No such file|FileNotFoundError|Cannot find any model weights", "a bad path. Check the model's folder"),
)


def stage(log: Path) -> str:
    """How far a start has come, in a few words. A start that has stalled in NCCL also gets the likely fix."""
    lines = _last_start(log)
    name = _stage_of(lines)
    if name == _STARTING_NCCL:
        silence = time.time() - log.stat().st_mtime
        if silence > _STALL_SECONDS:
            return f"{name}, and silent for {silence // 60:.0f} minutes. Most likely {_NCCL_HANGS}"
    if lines and (bar := re.search(r" (\d+)%(\|| Completed)", lines[-1])):
        return f"{name}, {bar[1]}%"
    return name


def explain(headline: str, log: Path) -> str:
    """The headline, with the likely cause, SGLang's own error and the end of the log."""
    lines = _last_start(log)
    last_words = _last_words(lines)
    errors = ["".join(groups) for groups in _EXCEPTION.findall("\n".join(last_words))]
    text = headline
    if cause := _cause(headline, lines, evidence=errors[-1:] or last_words[-3:]):
        text += f" Likely cause: {cause}."
    if errors:
        text += f"\nSGLang's error: {errors[-1][:600]}"
    last_lines = "\n".join(f"  {line[:300]}" for line in tail(log, 15).splitlines())
    return f"{text}\nThe end of {log}:\n{last_lines}"


def _last_start(log: Path) -> list[str]:
    """The log goes on through restarts. SGLang also logs each model that it can't import, which does no harm."""
    lines = [line for line in tail(log, _LINES).splitlines() if "Ignore import error" not in line]
    return _after_the_last(_NEW_START, lines)


def _after_the_last(pattern: str, lines: list[str]) -> list[str]:
    last = max((index for index, line in enumerate(lines) if re.search(pattern, line)), default=-1)
    return lines[last + 1 :]


def _stage_of(lines: list[str]) -> str:
    stages = (name for line in reversed(lines) for pattern, name in _STAGES if re.search(pattern, line))
    return next(stages, "starting")


def _last_words(lines: list[str]) -> list[str]:
    """The report of the first process that failed, since the others only follow it.

    Without such a report, all that came after the last sign of life. SGLang has survived any error before that.
    """
    for first, line in enumerate(lines):
        if re.search(_FATAL, line):
            later_entries = (index for index in range(first + 1, len(lines)) if re.match(r"\[\d{4}-", lines[index]))
            return lines[first : next(later_entries, None)]
    return _after_the_last("|".join([_AT_WORK, *(pattern for pattern, _ in _STAGES)]), lines)


def _cause(headline: str, lines: list[str], evidence: list[str]) -> str:
    for pattern, cause in _CAUSES:
        if any(re.search(pattern, line) for line in evidence):
            return cause
    text = "\n".join(lines)
    # When one of its processes fails, for whatever reason, SGLang sends itself signal 9.
    killed_itself = re.search(rf"(?i)sigquit|kill_process_tree|{_FATAL}", text)
    was_killed = re.search(r"signal 9|status 137", headline)  # the status is a container's word for that signal
    if re.search(r"[Ee]xit code:? -9", text) or (was_killed and not killed_itself):
        return "it was killed, most often for lack of the host's memory"
    if _stage_of(lines) == _STARTING_NCCL and re.search(r"[Tt]imeout|timed out", " ".join([headline, *evidence])):
        return _NCCL_HANGS
    return ""
