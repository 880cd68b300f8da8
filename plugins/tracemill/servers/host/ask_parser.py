"""Runs in SGLang's environment: parse a command line as the server would, and print the outcome as JSON."""

import argparse
import json
import sys
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def main() -> None:
    import sglang
    from sglang.srt.server_args import ServerArgs

    parser, error = Parser(), None
    ServerArgs.add_cli_args(parser)
    try:
        parser.parse_args(sys.argv[1:])
    except ValueError as refusal:
        error = str(refusal)
    options = [option for action in parser._actions for option in action.option_strings]
    print(json.dumps({"version": sglang.__version__, "options": options, "error": error}))


if __name__ == "__main__":
    main()
