"""What the SGLang on this host makes of a command line."""

from __future__ import annotations

import json
import logging
import threading
from dataclasses import asdict, dataclass

from tracemill.errors import FatalError
from tracemill.launch.agent import processes
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import servers_folder, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParserAnswer:
    """What a program's own parser says of a command line."""

    version: str
    options: list[str]
    error: str | None


def ask_parser(
    interpreter: Interpreter, package: str, argv: list[str], cache_key: str, stop: threading.Event
) -> ParserAnswer:
    """Ask the parser of `sglang` or of `sglang-router`. That takes seconds, so a pass is remembered."""
    remembered = servers_folder() / ".flags" / f"{cache_key}.json"
    if remembered.exists():
        return ParserAnswer(**json.loads(remembered.read_bytes()))
    program = program_name(package)
    log.info("Checking the launch flags with %s's own parser", program)
    result = processes.run([*interpreter.script("ask_parser.py"), package, *argv], stop, env=interpreter.environment())
    try:
        answer = ParserAnswer(**json.loads(result.stdout.splitlines()[-1]))
    except (IndexError, ValueError, TypeError):
        tail = "\n".join(result.stderr.splitlines()[-5:])
        raise FatalError(
            f"{interpreter.python} cannot import {program}:\n{tail}\n"
            f"Install {package} there, or point server.launch.python at an environment that has it."
        ) from None
    all_known = all(word in answer.options for word in argv if word.startswith("--"))
    if all_known and not answer.error:
        remembered.parent.mkdir(exist_ok=True)
        write_json(remembered, asdict(answer))
    return answer


def program_name(package: str) -> str:
    return "SGLang" if package == "sglang" else package
