"""Asks the SGLang on this host about its devices and flags. That takes seconds, so answers are remembered."""

from __future__ import annotations

import json
import logging
import os
import threading
from pathlib import Path
from typing import Any

from tracemill.errors import FatalError
from tracemill.launch.agent import images, processes
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import servers_folder, write_json

log = logging.getLogger(__name__)

_HEEDED = ("SGLANG_", "SGL_", "AITER_", "NCCL_", "ROCM_", "PYTHONPATH")  # of the host's variables
_DOING = {
    "devices": "Asking SGLang which devices it sees",
    "parse": "Checking the launch flags with SGLang's own parser",
    "resolve": "Checking the launch flags with SGLang's own resolver",
    "router": "Checking the launch flags with sglang-router's own parser",
}


def ask(
    interpreter: Interpreter, question: str, arguments: list[str], cache_key: str, stop: threading.Event
) -> dict[str, Any]:
    """scripts/ask_sglang.py has the questions. An answer holds until something is installed beside SGLang."""
    cache_key += images.short_hash(str(sorted(pair for pair in os.environ.items() if pair[0].startswith(_HEEDED))))
    if interpreter.image:  # its name may have come to mean another image
        cache_key += images.find(interpreter.image).digest[-12:]
    remembered = servers_folder() / ".answers" / f"{os.uname().nodename}-{cache_key}.json"  # hosts may share a home
    if remembered.exists():
        earlier = json.loads(remembered.read_bytes())
        if interpreter.image or earlier["changed"] == _last_changes(earlier["installed"]):
            return dict(earlier["answer"])
    log.info("%s", _DOING[question])
    command = [*interpreter.script("ask_sglang.py"), question, *arguments]
    result = processes.run(command, stop, env=interpreter.environment())
    try:
        printed = json.loads(result.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        package = "sglang-router" if question == "router" else "SGLang"
        tail = "\n".join(result.stderr.splitlines()[-5:])
        raise FatalError(
            f"{interpreter.python} cannot import {package}, or it fails at once:\n{tail}\n"
            f"Install {package} there, or point server.launch.python at an environment that has it."
        ) from None
    if printed["lasting"]:
        remembered.parent.mkdir(exist_ok=True)
        write_json(remembered, printed | {"changed": _last_changes(printed["installed"])})
    return dict(printed["answer"])


def _last_changes(paths: list[str]) -> list[int]:
    return [path.stat().st_mtime_ns for path in map(Path, paths) if path.exists()]
