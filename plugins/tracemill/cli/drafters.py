"""Commands for a trained drafter."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.terminal import say
from tracemill.errors import UsageError
from tracemill.recipe.evaluating import ROWS, SECONDS, drafter_path, order_for

Drafter = Annotated[str, typer.Option(metavar="PATH", help="Its checkpoint's folder, or its id on the Hub.")]


def evaluate(
    recipe: RecipeFile,
    drafter: Drafter,
    rows: Annotated[int, typer.Option(help="Prompts of each source.")] = ROWS,
    version: Annotated[str | None, typer.Option(help="The one version that the drafter was trained on.")] = None,
    against: Annotated[str | None, typer.Option(metavar="PATH", help="Another drafter, to compare it with.")] = None,
    seconds: Annotated[float, typer.Option(help="How long each load is timed. 0 measures no speed.")] = SECONDS,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Serve a drafter, and report its acceptance and speed on prompts that it has not seen."""
    from tracemill.recipe import load_recipe
    from tracemill.steps.evaluate import evaluate
    from tracemill.steps.evaluate.report import report
    from tracemill.storage.documents import encode

    loaded = load_recipe(recipe)
    order = order_for(loaded, Path.cwd(), drafter=drafter, against=against, version=version, rows=rows, seconds=seconds)
    evaluation = evaluate(loaded, order, AirflowConnections())
    if as_json:
        typer.echo(encode(evaluation), nl=False)
    else:
        say("\n".join(report(evaluation)))


def convert(
    recipe: RecipeFile, folder: Annotated[Path, typer.Argument(help="A new or empty folder.")], drafter: Drafter
) -> None:
    """Write a drafter as SGLang loads it, and print the flags for a server of your own."""
    from tracemill.launch.plan.flags import to_argv
    from tracemill.launch.plan.speculation import chain_flags
    from tracemill.model import files
    from tracemill.model.drafting import contents_of, describe_drafter
    from tracemill.recipe import load_recipe
    from tracemill.steps.prepare import prepare
    from tracemill.storage.base import opened

    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty. Name a new folder.")
    loaded = load_recipe(recipe)
    run = prepare(loaded.with_drafter(None), connections=AirflowConnections(), dry=True)
    model = run.settings.model
    config = files.read_config(model.path, model.commit, run.hub_token)
    spec = describe_drafter(drafter_path(drafter, Path.cwd()), config, run.hub_token)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents_of(spec, config, run.hub_token).items():
        with opened(content) as source, (folder / name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
    flags = {"speculative_draft_model_path": str(folder.absolute()), **spec.flags, **chain_flags(spec.flags)}
    say(f"The drafter is in {folder}. Add these flags to SGLang's command for {model.path}:\n")
    say(shlex.join(to_argv(flags)))
    say("\nWith them, SGLang runs only 48 requests at once, unless you set --max-running-requests.")
