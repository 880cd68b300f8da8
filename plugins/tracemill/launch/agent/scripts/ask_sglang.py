"""Runs in SGLang's environment, and prints the answer to one question as JSON. plan/answers.py has the fields.

devices MODEL      the devices that SGLang sees, and the commands that it ships for that model on them
parse ARGV...      whether SGLang's parser takes a command line
resolve ARGV...    that, and what would be in force in a server that is started with it
router ARGV...     whether the router's parser takes a command line
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

# Any other exception may come from the weights' absence, so it doesn't show that a start would fail.
_REFUSALS = (ValueError, AssertionError, RuntimeError, ImportError)
_SOME_PORT = 20000


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def sglang_parser() -> Parser:
    from sglang.srt.server_args import ServerArgs

    parser = Parser()
    ServerArgs.add_cli_args(parser)
    return parser


def devices(model: str) -> dict[str, Any]:
    from sglang.srt import utils

    if not (count := utils.get_device_count()):
        return {"lasting": False}  # a driver may be mended at any time
    name = utils.get_device_name()
    mib = utils.get_device_memory_capacity(utils.get_device())
    return {"count": count, "name": name, "mib": int(mib or 0), "commands": shipped_commands(model, name)}


def shipped_commands(model: str, device_name: str) -> list[dict[str, Any]]:
    """`model` is a Hub id, or the name of a folder that only one of SGLang's models has."""
    try:
        from sglang.cli import interactive
        from sglang.cli.interactive import _hardware_ids, command_argv
    except ImportError:  # older releases ship none
        return []
    wanted = model.replace("/", "--").lower()
    files = Path(interactive.__file__).with_name("_commands").glob("*.json")
    found = [file for file in files if wanted in (file.stem.lower(), file.stem.lower().partition("--")[2])]
    if len(found) != 1:
        return []
    return [
        {
            "mode": entry["mode"],
            "verified": entry["verified"] == "verified",
            "gpus": entry["gpus"],
            "url": entry["url"],
            "env": {name: value for name, value in entry["env"].items() if name not in os.environ},
            "argv": command_argv(entry["command"]),
        }
        for entry in json.loads(found[0].read_bytes())
        if entry["hw"] in _hardware_ids(device_name)
    ]


def parse(*argv: str) -> dict[str, Any]:
    return _parsed(sglang_parser(), argv)


def router(*argv: str) -> dict[str, Any]:
    from sglang_router.router_args import RouterArgs

    parser = Parser()
    RouterArgs.add_cli_args(parser)
    return _parsed(parser, argv)


def _parsed(parser: Parser, argv: tuple[str, ...]) -> dict[str, Any]:
    answer: dict[str, Any] = {"options": [option for action in parser._actions for option in action.option_strings]}
    try:
        parser.parse_args(argv)
    except ValueError as refusal:
        answer["error"] = str(refusal)
    return answer


def resolve(*argv: str) -> dict[str, Any]:
    parser = sglang_parser()
    answer = _parsed(parser, argv)
    if "error" in answer:
        return answer
    given = parser.parse_args(argv)
    try:
        try:
            args, in_force = _resolved(given)
        except _REFUSALS as refusal:
            return answer | {"refusal": str(refusal) or repr(refusal), "lasting": not isinstance(refusal, RuntimeError)}
        return answer | _figures(given, args, in_force)
    except Exception as error:
        return answer | {"unresolved": f"{type(error).__name__}: {error}", "lasting": False}


def _resolved(given: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Does what a server does before it loads any weights. Returns SGLang's arguments, and their plain values."""
    from sglang.srt.server_args import ServerArgs

    if given.nnodes > 1:
        given.dist_init_addr = f"127.0.0.1:{_SOME_PORT}"
    args = ServerArgs.from_cli_args(given)
    if hasattr(args, "resolve_once"):  # older releases resolve as they are built
        args.resolve_once()
    args.check_server_args()
    values = args.resolved_dict() if hasattr(args, "resolved_dict") else vars(args)
    if values["disaggregation_mode"] != "null" and "mooncake" in values["disaggregation_transfer_backend"]:
        _import_transfer_engine()
    return args, {name: value for name, value in values.items() if isinstance(value, (str, int, float))}


def _figures(given: argparse.Namespace, args: Any, in_force: dict[str, Any]) -> dict[str, Any]:
    from sglang.srt.configs.model_config import ModelConfig

    config = ModelConfig.from_server_args(args)
    return {
        "in_force": in_force,
        "chosen": [name for name, value in in_force.items() if getattr(given, name, value) != value],
        "context": config.context_len,
        "token_bytes": _token_bytes(config, in_force),
        "more_ports": _more_ports(args, given),
    }


def _import_transfer_engine() -> None:
    """SGLang imports it only once the weights are loaded, and then calls any failure a missing package."""
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise RuntimeError(
            f"the transfer engine for prefill and decode does not load ({error}). It needs the system's libibverbs: "
            "on Debian or Ubuntu, run apt-get install libibverbs1. On GPUs, it also needs the wheel for SGLang's CUDA, "
            "which is mooncake-transfer-engine-cuda13 for SGLang 1.0."
        ) from None


def _token_bytes(config: Any, in_force: dict[str, Any]) -> int:
    """What a token of the KV pool costs on each GPU, with its share of any pool that SGLang sizes in proportion."""
    groups = in_force["dp_size"] if in_force.get("enable_dp_attention") else 1
    groups = max(groups, in_force.get("attn_dp_size", 1))
    if config.attention_arch.name == "MLA":
        values = (config.kv_lora_rank + config.qk_rope_head_dim) / in_force.get("dcp_size", 1)
    else:
        values = config.get_num_kv_heads(in_force["tp_size"] // groups) * (config.head_dim + config.v_head_dim)
    layers = config.num_attention_layers
    windows = in_force.get("swa_full_tokens_ratio", 1)
    if ratios := getattr(config.hf_text_config, "compress_ratios", None):  # DeepSeek-V4, with its index and states
        values = 1.4 * config.head_dim
        layers = layers * windows + sum(1 / ratio for ratio in ratios if ratio)
    elif getattr(config, "full_attention_layer_ids", None):
        layers = len(config.full_attention_layer_ids) + windows * len(config.swa_attention_layer_ids)
    elif attending := getattr(config.hf_text_config, "full_attention_layer_ids", None):  # the others keep a state
        layers = len(attending) * (1 + in_force.get("mamba_full_memory_ratio", 0))
    kind = in_force["kv_cache_dtype"]
    width = 0.5 if "fp4" in kind else 1 if "8" in kind else config.dtype.itemsize
    return int(values * layers * width / in_force["pp_size"])


def _more_ports(args: Any, given: argparse.Namespace) -> int:
    """How many ports in a row the server's processes take, from that of `dist_init_addr` on."""
    from sglang.srt import server_args

    with mock.patch.object(server_args, "wait_port_available", create=True):
        taken = server_args.PortArgs.init_new(args)
    named = [int(name.rpartition(":")[2]) for name in vars(taken).values() if str(name).startswith("tcp:")]
    if not named:
        return 1 if given.nnodes > 1 else 0
    first = min(named) - 1
    return 1 + max(max(named) - first, getattr(server_args, "DP_ATTENTION_HANDSHAKE_PORT_DELTA", 0))


def main(question: str, *arguments: str) -> None:
    package = importlib.import_module("sglang_router" if question == "router" else "sglang")
    questions: dict[str, Any] = {"devices": devices, "parse": parse, "resolve": resolve, "router": router}
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # PortArgs leaves files
        answer = questions[question](*arguments)
    lasting = answer.pop("lasting", True)
    installed = [sysconfig.get_path("purelib"), package.__file__]
    print(json.dumps({"answer": answer | {"version": package.__version__}, "lasting": lasting, "installed": installed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
