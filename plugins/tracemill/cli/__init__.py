"""The `tracemill` command. Each command imports what it needs, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

import tracemill
from tracemill.cli import browse, data, drafters, importing, runs, server, setup, tune, versions
from tracemill.cli.signals import interrupt_on_signals
from tracemill.cli.terminal import complain, show_log
from tracemill.errors import Stopped, TracemillError

app = typer.Typer(
    help="Token-exact reasoning traces from SGLang.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so secrets
)
for command in (
    *(setup.demo, setup.up, setup.init, runs.run, runs.check, runs.status, runs.finish, runs.discard, runs.accept),
    tune.tune,
    *(versions.show, browse.browse, versions.versions, versions.diff, versions.verify),
    *(data.pull, drafters.evaluate, drafters.convert, data.prune, data.forget, data.audit),
):
    app.command()(command)
app.command("import")(importing.import_)
app.add_typer(server.app, name="server")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tracemill {tracemill.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the release.")] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(100_000)  # collect less often: imports and records make many objects, and few cycles
    show_log()
    interrupt_on_signals()
    try:
        app()
    except TracemillError as error:
        complain(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        file = f": {error.filename}" if error.filename else ""
        complain(f"{error.strerror or error}{file}.")
        sys.exit(1)
    except SystemExit as exit_:
        if exit_.code != 130:  # how Typer reports an interrupt
            raise
        complain(str(Stopped()))
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would search all that is imported for cycles as it exits
