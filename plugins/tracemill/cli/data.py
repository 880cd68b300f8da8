"""Commands that fetch, remove and audit stored data."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.terminal import say
from tracemill.cli.versions import Connection, Ids, Uri
from tracemill.wording import counted


def pull(
    uri: Uri,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    export: Annotated[
        str | None, typer.Option(help="A trainer's format: speculators, specforge, sft or messages.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="Only the rows that are new since this version.")] = None,
    connection: Connection = None,
    drafter: Annotated[str, typer.Option(help="The type that speculators is to train, such as dflash.")] = "eagle3",
) -> None:
    """Fetch a version's published rows with a card, for the Hub. With --export, a trainer's files and its command."""
    from tracemill import pull

    pulled = pull(uri, folder, export, since=since, connection=connection, drafter=drafter)
    if not pulled.rows and not pulled.removed:
        say(f"No row has been added, changed or removed since {since}, so nothing was written.")
        return
    say(f"{counted(pulled.rows, 'row is', 'rows are')} in {folder}.")
    if export is None:
        say("\nThey include your prompts and kept columns. To put them on the Hub, as private if the name is new:\n")
        say(f"hf upload OWNER/NAME {shlex.quote(str(folder))} --repo-type dataset --private --delete 'data/*'")
    if pulled.removed:
        gone = counted(len(pulled.removed), "earlier row is", "earlier rows are")
        say(f"{gone} gone or replaced. First drop the ids in {folder}/removed.txt.", "yellow")
    if pulled.server:
        say(f"\nStart the server that makes the hidden states, on GPUs of its own:\n\n{shlex.join(pulled.server)}")
    if pulled.script:
        say(f"\nTo train on them:\n\n{pulled.script}")
    if pulled.export:
        say(f"\nThen export the drafter, with your model.draft_model_config:\n\n{pulled.export}")
    if pulled.why_not_served:
        say(f"\n{pulled.why_not_served} So tracemill can't evaluate this drafter, or generate with it.", "yellow")
    elif pulled.checkpoint:
        say(f"\nTo measure the drafter in SGLang:\n\ntracemill evaluate RECIPE --drafter {pulled.checkpoint}")


def forget(
    recipe: RecipeFile,
    ids: Ids = None,
    source: Annotated[str | None, typer.Option(help="A whole source; with --id, the source that the id is in.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Really do it; without it, only list.")] = False,
    overlaps: Annotated[
        Literal["remove", "keep"] | None, typer.Option(help="What becomes of other rows that have one of their texts.")
    ] = None,
) -> None:
    """Remove rows or a source for good, from all versions, stored replies and later runs. A dry run without --apply."""
    from tracemill.dataset.forgetting import forget
    from tracemill.recipe import load_recipe

    for line in forget(load_recipe(recipe), AirflowConnections(), source, ids or (), apply, overlaps):
        say(line)


def prune(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="Its `retention` says what to keep.")],
    apply: Annotated[bool, typer.Option("--apply", help="Really delete; without it, only list.")] = False,
    keep: Annotated[int | None, typer.Option(min=1, help="In place of retention.keep.")] = None,
    generations: Annotated[
        bool, typer.Option("--generations", help="Also generations that nothing kept uses.")
    ] = False,
) -> None:
    """Remove old versions and scratch files. A dry run, unless --apply is given."""
    from tracemill.dataset.prune import prune
    from tracemill.recipe import load_recipe

    say(prune(load_recipe(recipe), AirflowConnections(), apply, generations, keep))


def audit(
    file: Annotated[Path, typer.Argument(help="Chat replies, conversations or rows of token ids.")],
    opener: Annotated[str, typer.Option("--open", help="The marker that opens a thought.")] = "<think>",
    closer: Annotated[str, typer.Option("--close", help="The marker that closes it.")] = "</think>",
) -> None:
    """Find lost reasoning in a data set that another tool made. Exits with 1 if there is any."""
    from tracemill.sources.audit import FINDINGS, audit

    result = audit(file, opener or "<think>", closer or "</think>")
    say(f"{result.sound:,} of {counted(result.rows, 'row is', 'rows are')} sound.", "bold")
    for name, count in result.counts.most_common():
        meaning, cause = FINDINGS[name]
        say(f"\n{count:,} {name} ({count / result.rows:.1%}, first in row {result.first[name]}): {meaning}.", "red")
        say(f"  Likely cause: {cause}.")
    say(f"\n{result.advice}")
    if result.counts:
        raise typer.Exit(1)
