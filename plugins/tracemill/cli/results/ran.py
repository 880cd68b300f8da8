"""What a run has published, and what that has cost."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tracemill.cli.results import Result
from tracemill.cli.terminal import say, table
from tracemill.cli.versions import print_summary
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Outcome, Projection
from tracemill.dataset.runs.settings import read_settings
from tracemill.dataset.runs.usage import Cost
from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import open_version
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.prepare import new_run_id
from tracemill.storage import open_storage
from tracemill.web.run_status import read_run_status


@dataclass(frozen=True, repr=False)
class Ran(Result):
    outcome: str
    version: str
    uri: str
    rows: int
    tokens: int
    quarantined: int
    pending: int
    projection: Projection | None
    _manifest: Manifest
    _note: str
    _cost: Cost | None

    def print(self) -> None:
        print_summary(self._manifest, trial=self.outcome == "trial")
        say(f"\nFiles: {self.uri}")
        if self._note:
            say(f"\n{self._note}", "yellow")
        print_cost(self._cost, self.projection)


def run(
    recipe: Recipe,
    connections: Connections,
    *,
    scheduled: bool = False,
    trial: int | None = None,
    shown: Callable[[RunFolder], AbstractContextManager[object]] = nullcontext,
) -> Ran:
    """`shown` shows the run's progress while it lasts. Without it, the steps log theirs."""
    folder = RunFolder(open_storage(recipe.uri, recipe.output.connection, connections), new_run_id())
    with shown(folder):
        outcome = run_recipe(recipe, connections, scheduled, trial, run_id=folder.id)
    return result_of(recipe, connections, folder, outcome)


def result_of(recipe: Recipe, connections: Connections, folder: RunFolder, outcome: Outcome) -> Ran:
    version = open_version(f"{recipe.uri}/{outcome.folder}", recipe.output.connection, connections)
    settings = read_settings(folder)
    status = read_run_status(folder, settings) if settings else None
    manifest = version.manifest
    return Ran(
        outcome=outcome.kind,
        version=version.name,
        uri=version.uri,
        rows=manifest.counts.published,
        tokens=manifest.statistics.output_tokens,
        quarantined=manifest.counts.quarantined,
        pending=manifest.counts.pending,
        projection=status.projection if status else None,
        _manifest=manifest,
        _note=outcome.note,
        _cost=status.cost if status else None,
    )


def print_cost(cost: Cost | None, projection: Projection | None) -> None:
    if cost:
        say(f"\n{cost}\n{cost.limit}")
    if projection:
        _print_projection(projection)


def _print_projection(projection: Projection) -> None:
    say(f"\nThe full run: {projection}\n", "bold")
    lines = []
    for name, source in projection.sources.items():
        share = source.tokens / max(1, projection.tokens)
        lines.append([name, source.prompts, source.tokens_in_words, f"{share:.1%}", f"{source.truncated:.1%}"])
    table(["source", "prompts", "tokens", "share", "truncated"], lines)
