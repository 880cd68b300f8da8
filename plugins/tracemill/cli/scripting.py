"""`--json`, for the commands that programs call."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import msgspec
import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else on standard output.")]


@contextmanager
def output_kept_clear() -> Iterator[None]:
    """Send to the log whatever is printed meanwhile, as by a model's own tokenizer code."""
    with redirect_stdout(sys.stderr):
        yield


def print_json(content: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(content)))
