"""Asks the SGLang on this host about its devices and flags. That takes seconds, so answers are remembered."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracemill.errors import FatalError
from tracemill.launch.agent import images, processes
from tracemill.launch.agent.claims import Claims
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import locked, servers_folder, write_json

log = logging.getLogger(__name__)

_HEEDED = ("SGLANG_", "SGL_", "AITER_", "NCCL_", "ROCM_", "PYTHONPATH")  # of the host's variables
_PLANNING_SECONDS = 600  # from an answer until the task that has asked claims its server
_DOING = {
    "devices": "Asking SGLang which devices it sees",
    "parse": "Checking the launch flags with SGLang's own parser",
    "resolve": "Checking the launch flags with SGLang's own resolver",
    "router": "Checking the launch flags with sglang-router's own parser",
}


def ask(
    interpreter: Interpreter, question: str, arguments: list[str], cache_key: str, stop: threading.Event
) -> dict[str, Any]:
    """scripts/ask_sglang.py has the questions."""
    cache_key += images.short_hash(str(sorted(pair for pair in os.environ.items() if pair[0].startswith(_HEEDED))))
    if interpreter.image:  # its name may have come to mean another image
        cache_key += images.find(interpreter.image).digest[-12:]
    file = _folder() / f"{os.uname().nodename}-{cache_key}.json"  # hosts may share a home
    if earlier := _recall(file, interpreter):
        return earlier
    printed = _run(interpreter, question, arguments, stop)
    with locked(_folder() / ".lock"):
        if earlier := _recall(file, interpreter):  # another task has asked meanwhile, and plans by its answer
            return earlier
        write_json(file, printed | {"changed": _last_changes(printed["installed"])})
    return dict(printed["answer"])


def forget_failures(cache_keys: list[str]) -> None:
    """Have these questions asked again, if their answers were failures that may pass."""
    with locked(_folder() / ".lock"):
        for key in cache_keys:
            for file in _folder().glob(f"{os.uname().nodename}-{key}*.json"):
                if not json.loads(file.read_bytes())["lasting"]:
                    file.unlink()


def _folder() -> Path:
    folder = servers_folder() / ".answers"
    folder.mkdir(exist_ok=True)
    return folder


def _recall(file: Path, interpreter: Interpreter) -> dict[str, Any] | None:
    """An answer holds until something is installed beside SGLang.

    A failure that may pass holds only while a server may have been planned from it. Another answer would make a later
    task plan another server, and wait for the GPUs of the first.
    """
    with suppress(FileNotFoundError):
        earlier = json.loads(file.read_bytes())
        if not interpreter.image and earlier["changed"] != _last_changes(earlier["installed"]):
            return None
        if not earlier["lasting"]:
            if time.time() - file.stat().st_mtime > _PLANNING_SECONDS and not _is_any_server_claimed():
                return None
            os.utime(file)
        return dict(earlier["answer"])
    return None


def _is_any_server_claimed() -> bool:
    return any(Claims(folder).live() for folder in servers_folder().glob("*/claims"))


def _run(interpreter: Interpreter, question: str, arguments: list[str], stop: threading.Event) -> dict[str, Any]:
    log.info("%s", _DOING[question])
    command = [*interpreter.script("ask_sglang.py"), question, *arguments]
    result = processes.run(command, stop, env=interpreter.environment())
    try:
        return dict(json.loads(result.stdout.splitlines()[-1]))
    except (IndexError, ValueError):
        package = "sglang-router" if question == "router" else "SGLang"
        tail = "\n".join(result.stderr.splitlines()[-5:])
        raise FatalError(
            f"{interpreter.python} cannot import {package}, or it fails at once:\n{tail}\n"
            f"Install {package} there, or point server.launch.python at an environment that has it."
        ) from None


def _last_changes(paths: list[str]) -> list[int]:
    return [path.stat().st_mtime_ns for path in map(Path, paths) if path.exists()]
