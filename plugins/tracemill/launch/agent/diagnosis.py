"""Why a server failed, as far as its log tells."""

from __future__ import annotations

import re
from pathlib import Path

from tracemill.launch.agent.folder import tail

_CAUSES = (
    (r"out of memory|OutOfMemory|Not enough memory", "out of memory. Raise tp_size, or change mem_fraction_static"),
    (r"No module named|ImportError", "a package is missing from SGLang's environment. Install it there"),
    (r"[Aa]ddress already in use", "a port that SGLang needs is taken. Stop what holds it"),
    (r"No space left", "the disk is full. Free some space"),
    (r"trust_remote_code=True", "the model needs its own code. Set model.trust_remote_code: true"),
    (r"No such file.*\b(ninja|nvcc)'", "SGLang compiles kernels, and lacks ninja or nvcc. Install them for it"),
    (r"No such file|FileNotFoundError|Cannot find any model weights", "a bad path. Check the model's folder"),
    (r"exit code -9|signal 9", "it was killed, most often for lack of the host's memory"),
)


def explain(headline: str, log: Path) -> str:
    """The headline, with the likely cause and the end of the log."""
    recent = f"{tail(log, 200)}\n{headline}"
    cause = next((f" Likely cause: {why}." for pattern, why in _CAUSES if re.search(pattern, recent)), "")
    last_lines = "\n".join(f"  {line[:300]}" for line in tail(log, 15).splitlines())
    return f"{headline}{cause}\nThe end of {log}:\n{last_lines}"
