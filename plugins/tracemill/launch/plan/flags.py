"""SGLang's command line: the family's flags with the recipe's over them."""

import json
from typing import Any

from tracemill.errors import UsageError, suggestion
from tracemill.launch.plan.answers import Resolution
from tracemill.launch.plan.parallel import spelled_out
from tracemill.model import families
from tracemill.model.spec import ModelSpec

REFUSED = {
    "allow_auto_truncate": "it cuts prompts silently, so rows would hold tokens that the model never saw",
    "skip_tokenizer_init": "preflight needs the server's tokenizer",
    "is_embedding": "an embedding server generates nothing",
    "config": "flags in a file can't be checked; put them in server.launch.args",
    "host": "set server.launch.host instead",
    "port": "set server.launch.port instead",
    "model": "set model.path or server.launch.model_path instead",
    "model_path": "set model.path or server.launch.model_path instead",
    "tokenizer_path": "set model.tokenizer instead",
    "chat_template": "set model.chat_template instead",
    "revision": "set model.revision instead",
    "trust_remote_code": "set model.trust_remote_code instead",
}
# Parsers that SGLang has under two names.
_SAME_PARSER = {"qwen25": "qwen", "glm45": "glm", "qwen3-thinking": "qwen3"}
_RENAMED = {"cuda_graph_max_bs": "cuda_graph_max_bs_decode"}


def merged_flags(model: ModelSpec, args: dict[str, Any]) -> dict[str, Any]:
    family = families.named(model.family)
    expected = {"reasoning_parser": family.reasoning_parser, "tool_call_parser": family.tool_parser}
    for name, value in args.items():
        if name == "trust_remote_code" and value == model.trust_remote_code:
            continue
        if name in REFUSED and value is not False:
            raise UsageError(f"server.launch.args.{name} is refused: {REFUSED[name]}.")
        wanted = expected.get(name) if family.binding else None
        if wanted and value != "auto" and _parser(value) != _parser(wanted):
            raise UsageError(
                f"server.launch.args.{name} is {value}, but the {family.name} family needs {wanted}. Remove "
                "the flag, or set model.family if the model is of another family."
            )
    if reason := unsafe(args):
        raise UsageError(f"server.launch.args: {reason}.")
    parsers = {name: parser for name, parser in expected.items() if parser}
    return {**parsers, "trust_remote_code": model.trust_remote_code, **spelled_out(args)}


def _parser(name: object) -> str:
    return _SAME_PARSER.get(str(name), str(name))


def unsafe(flags: dict[str, Any]) -> str | None:
    """Why a server with these flags in force would give wrong data, if it would."""
    for name in ("allow_auto_truncate", "is_embedding"):
        if flags.get(name):
            return f"{name} is on, and {REFUSED[name]}"
    if flags.get("load_format") == "dummy":
        return "load_format is dummy, which serves random weights"
    for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
        if flags.get(name) not in (None, 1):
            return f"{name} is not 1, so the drafter's tokens would pass for the model's"
    return None


def to_argv(flags: dict[str, Any]) -> list[str]:
    argv = []
    for name, value in flags.items():
        if value is None or value is False:
            continue
        argv.append("--" + name.replace("_", "-"))
        if value is True:
            continue
        values = value if isinstance(value, list) else [value]
        argv += [each if isinstance(each, str) else json.dumps(each) for each in values]
    return argv


def flag_problem(flags: dict[str, Any], answer: Resolution, program: str) -> str | None:
    """What is wrong with these flags, given what the program's own parser has said of them."""
    known = [option.removeprefix("--").replace("-", "_") for option in answer.options]
    for name, value in flags.items():
        # argparse accepts abbreviations, which would slip past the refusals above.
        if name not in known and to_argv({name: value}):
            renamed = _RENAMED.get(name)
            hint = f"It is now {renamed}." if renamed in known else suggestion(name, known, fallback="")
            return f"server.launch.args.{name}: {program} {answer.version} has no such flag. {hint}".strip()
    if answer.error:
        return f"server.launch.args: {program} {answer.version} refuses them: {answer.error}"
    return None
