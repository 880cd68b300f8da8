"""Commands on stored data: ours, and for `audit`, another tool's."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.terminal import passage, say, table
from tracemill.errors import FatalError

if TYPE_CHECKING:
    from tracemill.dataset.versions.manifest import Manifest

Uri = Annotated[str, typer.Argument(help="A data set (<output.uri>/<name>) or one of its versions.")]
Connection = Annotated[str | None, typer.Option(help="An Airflow AWS connection, in place of the AWS environment.")]


def show(
    uri: Uri,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print.")] = 2,
    quarantined: Annotated[bool, typer.Option("--quarantined", help="Print quarantined rows.")] = False,
    connection: Connection = None,
) -> None:
    """Summary and sample rows of a data set or version."""
    from tracemill.dataset.versions.reader import open_version

    version = open_version(uri, connection, AirflowConnections())
    _summary(version.manifest)
    for row in version.first_rows("quarantine/" if quarantined else "data/", rows):
        _trace(row)
    say(f"\nFiles: {version.uri}")


def verify(uri: Uri, connection: Connection = None) -> None:
    """Check a version's checksums, counts and rows against its manifest."""
    from tracemill.dataset.versions.reader import open_version
    from tracemill.dataset.versions.verify import verify

    version = open_version(uri, connection, AirflowConnections())
    if problems := verify(version):
        raise FatalError(
            "\n  ".join([f"{version.uri} is damaged:", *problems])
            + "\nTo mend the latest version, delete a damaged file and run its recipe again. That builds a new version "
            "from the stored replies. An older version can only be restored from a copy."
        )
    manifest, counts = version.manifest, version.manifest.counts
    say(
        f"Version {manifest.version} is sound: {len(manifest.files)} files, {counts.published:,} published and "
        f"{counts.quarantined:,} quarantined rows."
    )


def pull(
    uri: Uri,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    export: Annotated[str, typer.Option(help="The trainer's format, such as specforge or speculators.")],
    since: Annotated[str | None, typer.Option(help="Only the rows that are new since this version.")] = None,
    connection: Connection = None,
) -> None:
    """Download and verify a trainer's export, or build it from the shards, and print the trainer's command."""
    from tracemill import pull

    pulled = pull(uri, folder, export, since, connection)
    if not pulled.rows:
        say(f"No row is new since {since}, so nothing was written.")
        return
    say(f"{pulled.rows:,} rows are in {folder}." + (f" To train on them:\n\n{pulled.script}" if pulled.script else ""))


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
    file: Annotated[Path, typer.Argument(help="JSONL of chat replies or conversations.")],
    opener: Annotated[str, typer.Option("--open", help="The marker that opens a thought.")] = "<think>",
    closer: Annotated[str, typer.Option("--close", help="The marker that closes it.")] = "</think>",
) -> None:
    """Find lost reasoning in a data set that another tool made. Exits with 1 if there is any."""
    from tracemill.sources.audit import FINDINGS, audit

    result = audit(file, opener or "<think>", closer or "</think>")
    say(f"{result.sound:,} of {result.rows:,} rows are sound.", "bold")
    for name, count in result.counts.most_common():
        meaning, cause = FINDINGS[name]
        say(f"\n{count:,} {name} ({count / result.rows:.1%}, first in row {result.first[name]}): {meaning}.", "red")
        say(f"  Likely cause: {cause}.")
    if result.counts:
        raise typer.Exit(1)


def _summary(manifest: Manifest) -> None:
    statistics = manifest.statistics
    say(f"\n{manifest.name}, version {manifest.version}", "bold")
    say(f"Model: {manifest.model['path']}\n")
    names: tuple[str, ...] = ("read", "duplicate", "filtered", "rejected", "selected")
    rows = [
        [s.name, *(getattr(s.input, name) for name in names), s.output.published, s.output.quarantined]
        for s in manifest.sources
    ]
    names += ("published", "quarantined")
    table(["source", *names], [*rows, ["total", *(getattr(manifest.counts, name) for name in names)]])
    say(
        f"\n{statistics.output_tokens:,} generated tokens published, {statistics.reasoning_tokens:,} of them reasoning."
    )
    if manifest.partial:
        say(f"This version is partial: {manifest.counts.pending:,} prompts are still to generate.", "yellow")
    if manifest.length_bias:
        say(manifest.length_bias, "yellow")
    if manifest.spending:
        say(f"Tokens paid for: {manifest.spending}")
    say(f"Replay proof: {manifest.replay}")
    if statistics.resampled:
        say(f"Resampled: {statistics.resampled:,}")
    if statistics.faults:
        say("Failed checks: " + ", ".join(f"{count:,} {name}" for name, count in statistics.faults.items()))
    if early := {
        name: count
        for name, count in statistics.endings.items()
        if name in ("tool_mismatch", "too_long", "unrenderable")
    }:
        say("Conversations ended early: " + ", ".join(f"{count:,} {name}" for name, count in early.items()))


def _trace(row: dict[str, Any]) -> None:
    verdict = f", quarantined as {', '.join(row['reasons'])}" if row.get("reasons") else ""
    counts = f"{row['prompt_tokens']:,} prompt + {row['output_tokens']:,} generated tokens"
    say(f"\n{row['source']} {row['source_id']} ({counts}){verdict}", "cyan")
    passage("Prompt", next(m["content"] for m in reversed(row["messages"]) if m["role"] in ("user", "tool")))
    calls = [call["function"] for call in row["messages"][-1]["tool_calls"] or ()]
    for title, text in (
        ("Reasoning", row["reasoning"]),
        ("Answer", row["content"]),
        ("Tool calls", "\n".join(f"{call['name']} {call['arguments']}" for call in calls)),
        ("Error", row.get("error")),
    ):
        if text:
            passage(title, text)
