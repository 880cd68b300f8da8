"""Runs in SGLang's CPU runtime, to put many questions to the real SGLang in one process. JSON goes in and out."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

ask = runpy.run_path(sys.argv[1])
sys.path.remove(str(Path(__file__).parent))


def commands():
    """Every shipped command, as tracemill's script finds it for its model and a device of its kind."""
    from sglang.cli import interactive

    found = []
    for file in sorted(Path(interactive.__file__).with_name("_commands").glob("*.json")):
        model = file.stem.replace("--", "/")
        for device in [f"{name} 80GB" for name, kinds in interactive._HARDWARE if kinds]:
            found += [(model, device, command) for command in ask["shipped_commands"](model, device)]
    shipped = sum(len(json.loads(each.read_text())) for each in file.parent.glob("*.json"))
    return {"shipped": shipped, "found": found}


def parsed():
    """For each command line, what the parser makes of it and the ports that SGLang would take."""
    from sglang.srt import server_args

    parser = ask["sglang_parser"]()
    options = {option: action.dest for action in parser._actions for option in action.option_strings}
    usual = vars(parser.parse_args(["--model-path", "dummy"]))
    answers = []
    for argv in json.load(sys.stdin):
        given = parser.parse_args(argv)
        values = {name: str(value) for name, value in vars(given).items() if value != usual[name]}
        given.model_path, given.tokenizer_worker_num = "dummy", 1
        with mock.patch.object(server_args, "wait_port_available"), mock.patch("tempfile.NamedTemporaryFile"):
            taken = server_args.PortArgs.init_new(server_args.ServerArgs.from_cli_args(given))
        ports = [int(name.rpartition(":")[2]) for name in vars(taken).values() if str(name).startswith("tcp:")]
        if ports:
            first = min(ports) - 1
            base = first if given.dist_init_addr else given.port
            ports += [first, base + server_args.DP_ATTENTION_HANDSHAKE_PORT_DELTA]
        answers.append({"values": values, "ports": [given.port, *ports]})
    return {"options": options, "answers": answers}


print(json.dumps({"commands": commands, "parsed": parsed}[sys.argv[2]]()))
