"""Commands that look at published versions."""

from __future__ import annotations

from itertools import groupby, islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.scripting import AsJson, print_json
from tracemill.cli.terminal import passage, say, table
from tracemill.errors import FatalError, UsageError, suggestion
from tracemill.wording import counted

if TYPE_CHECKING:
    from tracemill.dataset.runs.results import InputCounts, OutputCounts
    from tracemill.dataset.versions.history import Entry
    from tracemill.dataset.versions.manifest import Counts, Manifest
    from tracemill.storage import Storage
    from tracemill.web.rows.files import RowContent
    from tracemill.web.rows.filters import Filter, Kind
    from tracemill.web.rows.search import FoundRow

Uri = Annotated[str, typer.Argument(help="A data set (<output.uri>/<name>) or one of its versions.")]
Connection = Annotated[str | None, typer.Option(help="An Airflow AWS connection, in place of the AWS environment.")]
Ids = Annotated[list[str] | None, typer.Option("--id", help="A row's id, conversation_id or source_id. Repeatable.")]
_VersionName = Annotated[str, typer.Argument(help="A version's name, a part of it that no other has, or `latest`.")]

_EARLY_ENDINGS = ("tool_mismatch", "too_long", "unrenderable")


def show(
    uri: Uri,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print.")] = 2,
    quarantined: Annotated[bool, typer.Option("--quarantined", help="Print quarantined rows.")] = False,
    connection: Connection = None,
    source: Annotated[str | None, typer.Option(help="Only rows of this source.")] = None,
    ids: Ids = None,
    reason: Annotated[str | None, typer.Option(help="Only rows that fail this check, or have a low_score.")] = None,
    text: Annotated[
        str | None, typer.Option(help="Only rows with all these words in their messages or thoughts.")
    ] = None,
) -> None:
    """Summary and sample rows of a data set or version, or the rows that you select."""
    from tracemill.dataset.versions.reader import open_version
    from tracemill.web.rows.filters import Filter
    from tracemill.web.rows.published import VersionRows
    from tracemill.web.rows.search import find_rows

    version = open_version(uri, connection, AirflowConnections())
    kind: Kind | None
    if reason:
        kind = None  # the reason says whether rows are quarantined or have a low score
    elif quarantined:
        kind = "quarantined"
    elif ids or text:
        kind = None  # someone who looks for a row must find it wherever it is
    else:
        kind = "passed"
    wanted = Filter(kind=kind, source=source, reason=reason, ids=tuple(ids or ()), text=text, replies=True)
    stored = VersionRows(version)
    if not reason or reason not in stored.reasons:  # which may have a check that is newer than the version
        _require_known_names(wanted, version.manifest)
    matching = find_rows(stored.files, wanted)
    for sentence in stored.blind_spots(wanted):
        say(sentence, "yellow")

    if source or ids or reason or text:
        found = list(islice(matching, rows + 1))
        _print_rows(found[:rows])
        if len(found) > rows:
            say("\nMore rows match; raise --rows to see them.")
        elif not found and kind == "passed":
            say("No row matches. --quarantined looks among the quarantined ones.")
        elif not found:
            say("No row matches.")
    else:
        print_summary(version.manifest, trial="/work/runs/" in version.uri)
        _print_rows(list(islice(matching, rows)))
    say(f"\nFiles: {version.uri}")


def versions(uri: Uri, connection: Connection = None, as_json: AsJson = False) -> None:
    """List a data set's versions."""
    from tracemill.dataset.versions.history import read_history

    history = read_history(_published_data_set(uri, connection))
    if as_json:
        if history.damaged:  # a program must not take the list for whole
            raise FatalError("\n".join(history.damaged))
        print_json({"versions": list(map(_as_dict, history.entries)), "withdrawn": history.withdrawn})
        return
    lines = []
    for entry in history.entries:
        manifest = entry.version.manifest
        counts = [manifest.counts.published, manifest.statistics.output_tokens, manifest.counts.quarantined]
        lines.append([manifest.version, manifest.epoch, *counts, manifest.statistics.scores, ", ".join(entry.notes)])
    table(["version", "epoch", "rows", "tokens", "quarantined", "accuracy", ""], lines)
    for sentence in history.withdrawn:
        say(sentence, "dim")
    if history.damaged:
        raise FatalError("\n".join(history.damaged))


def _as_dict(entry: Entry) -> dict[str, object]:
    manifest = entry.version.manifest
    scores = manifest.statistics.scores
    return {
        "version": manifest.version,
        "uri": entry.version.uri,
        "started": manifest.started,
        "model": manifest.model["path"],
        "epoch": manifest.epoch,
        "rows": manifest.counts.published,
        "splits": manifest.splits,
        "tokens": manifest.statistics.output_tokens,
        "quarantined": manifest.counts.quarantined,
        "accuracy": scores.mean if scores.count else None,
        "notes": entry.notes,
    }


def diff(
    uri: Uri,
    old: _VersionName,
    new: _VersionName,
    ids: Annotated[bool, typer.Option("--ids", help="List each row's id, after + - or ~, and nothing else.")] = False,
    connection: Connection = None,
) -> None:
    """The published rows that were added, removed and changed between two versions, and the settings that differ."""
    from tracemill.dataset.versions.difference import briefly, rows_between, settings_between
    from tracemill.dataset.versions.reader import open_version

    storage = _published_data_set(uri, connection)
    before = open_version(_version_uri(storage, old), connection, AirflowConnections())
    after = open_version(_version_uri(storage, new), connection, AirflowConnections())
    rows = rows_between(before, after)
    if ids:
        for sign, row_ids in (("+", rows.added), ("-", rows.removed), ("~", rows.changed)):
            for row_id in sorted(row_ids):
                print(sign, row_id)
        return
    say(f"From {before.name} to {after.name}", "bold")
    say("\n".join(rows.account))
    if settings := settings_between(before.manifest, after.manifest):
        say()
        table(["setting", "from", "to"], ([key, *briefly(*pair)] for key, pair in settings.items()))
    else:
        say("No setting differs.")


def verify(uri: Uri, connection: Connection = None) -> None:
    """Check a version's checksums, counts and rows against its manifest."""
    from tracemill.dataset.versions.public import is_public_copy
    from tracemill.dataset.versions.reader import open_version
    from tracemill.dataset.versions.verify import verify

    version = open_version(uri, connection, AirflowConnections())
    if problems := verify(version):
        raise FatalError(
            "\n  ".join([f"{version.uri} is damaged:", *problems])
            + "\nTo mend the latest version, delete a damaged file and run its recipe again. That builds a new version "
            "from the stored replies. An older version can only be restored from a copy."
        )
    manifest = version.manifest
    verdict = "matches its manifest" if manifest.cautions else "is sound"
    rows = f"{manifest.counts.published:,} published and {counted(manifest.counts.quarantined, 'quarantined row')}"
    if is_public_copy(manifest):
        rows = counted(manifest.counts.published, "published row")
    say(f"Version {manifest.version} {verdict}: {counted(len(manifest.files), 'file')}, {rows}.")
    for caution in manifest.cautions:
        say(caution, "yellow")


def open_data_set(uri: str, connection: str | None) -> Storage:
    """The data set's storage, given the data set's URI or that of one of its versions."""
    from tracemill.storage import open_storage

    uri = uri.rstrip("/")
    data_set, _, version = uri.removesuffix("/manifest.json").rpartition("/versions/")
    names_a_version = data_set and "/" not in version
    return open_storage(data_set if names_a_version else uri, connection, AirflowConnections())


def _published_data_set(uri: str, connection: str | None) -> Storage:
    from tracemill.dataset.versions.manifest import WITHDRAWN

    storage = open_data_set(uri, connection)
    if not storage.folders("versions") and not storage.list(WITHDRAWN):
        raise UsageError(f"Nothing is published at {storage.uri}. Give <output.uri>/<name>.")
    return storage


def _version_uri(storage: Storage, name: str) -> str:
    """`name` is `latest`, or any part of a version's name."""
    from tracemill.dataset.versions.manifest import withdrawn_key

    if name == "latest":
        return storage.uri
    known = sorted(storage.folders("versions"))
    matching = [version for version in known if name in version]
    if len(matching) > 1:
        raise UsageError(f"{name!r} is part of several versions' names: {', '.join(matching)}. Give more of one.")
    if matching:
        return f"{storage.uri}/versions/{matching[0]}"
    if storage.exists(withdrawn_key(name)):
        return f"{storage.uri}/versions/{name}"  # opening it says what has replaced it
    raise UsageError(f"{storage.uri} has no version {name}. {suggestion(name, known)}")


def _require_known_names(wanted: Filter, manifest: Manifest) -> None:
    """A misspelt source or reason must not read as "no row matches"."""
    from tracemill.dataset.records import REPLAY_MISMATCH
    from tracemill.quality.checks import CHECKS
    from tracemill.web.rows.files import LOW_SCORE_REASON

    sources = [source.name for source in manifest.sources]
    if wanted.source is not None and wanted.source not in sources:
        raise UsageError(f"This version has no source {wanted.source!r}. {suggestion(wanted.source, sources)}")
    custom = manifest.recipe.get("validate", {}).get("custom", ())  # a public copy has no checks
    reasons = [*CHECKS, *custom, LOW_SCORE_REASON, REPLAY_MISMATCH]
    if wanted.reason is not None and wanted.reason not in reasons:
        raise UsageError(f"There is no reason {wanted.reason!r}. {suggestion(wanted.reason, reasons)}")


def print_summary(manifest: Manifest, trial: bool) -> None:
    statistics = manifest.statistics
    say(f"\n{manifest.name}, {'trial' if trial else 'version'} {manifest.version}", "bold")
    say(f"Model: {manifest.model['path']}\n")
    _print_row_counts(manifest, trial)
    if len(manifest.sources) > 1 or statistics.scores.replies:
        _print_tokens_and_scores(manifest)
    kept = f"{statistics.output_tokens:,} generated tokens {'pass' if trial else 'published'}"
    say(f"\n{kept}, {statistics.reasoning_tokens:,} of them reasoning.")
    if statistics.imported or statistics.retokenized:
        say(f"Rows from other tools: {statistics.imported:,} imported, {statistics.retokenized:,} retokenized")
    if manifest.partial:
        pending = counted(manifest.counts.pending, "prompt is", "prompts are")
        what = "The trial was stopped early" if trial else "This version is partial"
        say(f"{what}: {pending} still to generate.", "yellow")
    if manifest.length_bias:
        say(manifest.length_bias, "yellow")
    if manifest.spending:
        say(f"Tokens paid for: {manifest.spending}")
    say(f"Replay proof: {manifest.replay}")
    if statistics.shared_turns:
        say(f"Turns shared by conversations that begin alike, and not repeated: {statistics.shared_turns:,}")
    if statistics.resampled:
        say(f"Resampled: {statistics.resampled:,}")
    if statistics.faults:
        say("Failed checks: " + ", ".join(f"{count:,} {name}" for name, count in statistics.faults.items()))
    ended_early = [f"{count:,} {name}" for name, count in statistics.endings.items() if name in _EARLY_ENDINGS]
    if ended_early:
        say("Conversations ended early: " + ", ".join(ended_early))


def _print_row_counts(manifest: Manifest, trial: bool) -> None:
    def line(name: str, inputs: list[InputCounts], rows: OutputCounts | Counts) -> dict[str, object]:
        """The prompts that a trial didn't draw, or that were not taken, are stored among the filtered ones."""
        undrawn = sum(each.filtered_by.get("trial", 0) for each in inputs)
        not_taken = sum(each.not_taken for each in inputs)
        selected = sum(each.selected for each in inputs)
        cells: dict[str, object] = {
            "source": name,
            "read": sum(each.read for each in inputs),
            "duplicate": sum(each.duplicate for each in inputs),
            "filtered": sum(each.filtered for each in inputs) - undrawn - not_taken,
            "rejected": sum(each.rejected for each in inputs),
        }
        if any(source.input.not_taken for source in manifest.sources):
            cells["not taken"] = not_taken
        if trial:
            cells |= {"outside the trial": undrawn, "in the trial": selected, "passed": rows.published}
        else:
            cells |= {"selected": selected, "published": rows.published}
        return cells | {"quarantined": rows.quarantined}

    lines = [line(source.name, [source.input], source.output) for source in manifest.sources]
    lines.append(line("total", [source.input for source in manifest.sources], manifest.counts))
    table(list(lines[0]), [list(cells.values()) for cells in lines])
    for source in manifest.sources:
        if source.input.shortfall:
            say(f"Source {source.name} has not met its target in tokens: {source.input.shortfall}.", "yellow")


def _print_tokens_and_scores(manifest: Manifest) -> None:
    total = manifest.statistics
    outputs = [source.output for source in manifest.sources]
    columns: dict[str, list[Any]] = {
        "source": [source.name for source in manifest.sources],
        "tokens": [output.output_tokens for output in outputs],
        "share": [f"{output.output_tokens / max(1, total.output_tokens):.1%}" for output in outputs],
    }
    if total.scores.replies:
        columns["graded"] = [output.scores.count for output in outputs]
        columns["accuracy"] = [output.scores for output in outputs]
    if total.scores.unscored:
        columns["no score"] = [output.scores.unscored for output in outputs]
    if total.low_score:
        columns["low score"] = [output.low_score for output in outputs]
    say()
    table(list(columns), zip(*columns.values(), strict=True))


def _print_rows(found: list[FoundRow]) -> None:
    for file, group in groupby(found, lambda row: row.file):
        rows = list(group)
        contents = file.contents([row.number for row in rows], with_ids=False)
        for row, content in zip(rows, contents, strict=True):
            _print_row(row.columns, content)


def _print_row(listed: dict[str, Any], content: RowContent) -> None:
    from tracemill.web.rows.shown import tool_calls_text

    name = f"{listed['source']} {listed['source_id']}"
    if listed["kind"] in ("rejected", "duplicate"):
        say(f"\n{name} ({listed['kind']})", "cyan")
        passage("Why it never became a prompt", f"{listed['place']}: {listed['title']}")
        return

    heading = f"{name} ({content.facts['prompt_tokens']:,} prompt + {listed['output_tokens']:,} generated tokens)"
    if listed["kind"] == "quarantined":
        heading += f", quarantined as {', '.join(listed['reasons'])}"
    elif listed["kind"] == "low_score":
        heading += ", left out for its score"
    if listed["kept"]:
        heading += f", kept though it fails {', '.join(listed['kept'])}"
    if listed["score"] is not None:
        heading += f", score {listed['score']:g}"
    say(f"\n{heading}", "cyan")
    say(f"id {listed['id']}", "dim")

    asked = [message["content"] for message in content.messages if message["role"] in ("user", "tool")]
    passages = {"Prompt": asked[-1] if asked else None}
    last = content.messages[-1]
    if last["role"] == "assistant":  # a request that failed has left no reply
        passages["Reasoning"] = last["reasoning_content"]
        passages["Answer"] = last["content"]
        passages["Tool calls"] = tool_calls_text(last)
    passages["Reference"] = content.facts["reference"]
    passages["Metadata"] = content.facts["metadata"]
    passages["Error"] = content.error
    for title, text in passages.items():
        if text:
            passage(title, text)
