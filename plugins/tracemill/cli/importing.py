"""The command that takes in replies which other tools have made."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.terminal import passage, say

_MOST_REASONS = 20


def import_(
    recipe: RecipeFile,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Replies as ids or text, or SGLang's log.")],
    apply: Annotated[bool, typer.Option("--apply", help="Really store them; without it, only list.")] = False,
    sampling: Annotated[
        str | None, typer.Option(help="If the rows don't tell it: like temperature=0.6,top_p=0.95, or `recipe`.")
    ] = None,
    retokenize: Annotated[bool, typer.Option("--retokenize", help="Also take replies that are only text.")] = False,
    within_limits: Annotated[
        bool, typer.Option("--within-limits", help="Read no source beyond its limit for replies that match nothing.")
    ] = False,
) -> None:
    """Take in replies that another tool has made, so that no run pays for them again. A dry run without --apply."""
    from tracemill.recipe import load_recipe

    loaded = load_recipe(recipe)

    from tracemill.steps.importing import import_replies

    account = import_replies(
        loaded,
        files,
        AirflowConnections(),
        sampling=sampling,
        retokenize=retokenize,
        within_limits=within_limits,
        apply=apply,
    )
    total = account.taken + sum(left.replies for left in account.left)
    say(f"{'Took' if apply else 'Would take'} {account.taken:,} of {total:,}, with {account.tokens:,} tokens.", "bold")
    for count, what in (
        (account.imported, "imported with their exact ids"),
        (account.retokenized, "retokenized from text"),
        (account.cut, "that are or may be cut, for the next run to continue"),
    ):
        if count:
            say(f"  {count:,} {what}")
    for left in account.left[:_MOST_REASONS]:
        say(f"\n{left.replies:,} left: {left.reason}.", "yellow")
        say(f"  The first is {left.first}.")
        if left.prompt:
            passage("Its prompt, to compare with what `tracemill check` shows", left.prompt)
    if others := sum(left.replies for left in account.left[_MOST_REASONS:]):
        say(f"\n{others:,} left for other reasons.", "yellow")
    if account.unread_sources:
        names = ", ".join(account.unread_sources)
        say(f"\nOnly a part of {names} was read. To match the other rows too, import without --within-limits.")
    if account.session:
        say(f"\nThe next run has a server score a sample of them. `tracemill discard {account.session}` undoes this.")
    elif account.taken:
        say("\nThis was a dry run. Add --apply to store them.")
