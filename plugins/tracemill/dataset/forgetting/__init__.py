"""Remove rows or a source for good, as for a takedown: from the versions, from all of `work/`, and from later runs."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import PurePosixPath

from tracemill.dataset import journal
from tracemill.dataset.forgetting import finding
from tracemill.dataset.forgetting.amending import Amendment, amend, amendment_of
from tracemill.dataset.forgetting.tombstones import Forgotten, read_forgotten, store_forgotten
from tracemill.dataset.hold import runs_kept_out
from tracemill.dataset.journal import unfinished
from tracemill.dataset.journal.files import store_without
from tracemill.dataset.runs.folder import RUNS
from tracemill.dataset.state import DATASET
from tracemill.dataset.storage import Storage, documents, open_storage
from tracemill.dataset.storage.dry import DryStorage
from tracemill.dataset.storage.tables import values
from tracemill.dataset.versions.manifest import COUNTS, LATEST, LISTINGS, SHARED, Uses, derived_keys, shared_key
from tracemill.dataset.versions.reader import all_versions
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections

_WITHOUT_PROMPTS = ("settings.json", "outcome.json", "announced-")  # of a run's files


def forget(
    recipe: Recipe, connections: Connections, source: str | None, ids: Sequence[str], apply: bool
) -> Iterator[str]:
    """Yields an account of what it does, or would do. If it is interrupted, the same call completes it."""
    if not source and not ids:
        raise UsageError("Name what is to be forgotten: rows with --id, or a whole source with --source.")
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    if not storage.exists(DATASET) and not storage.exists(LATEST):
        raise UsageError(f"Nothing is stored at {storage.uri}, so there is nothing to forget.")
    with runs_kept_out(storage, "forget") if apply else nullcontext() as rival:
        if rival:
            raise FatalError(
                f"{rival.name} is under way. Let it end, or end it with `tracemill finish`; then try again."
            )
        if apply:
            journal.drain_spool(storage)
        else:
            storage = DryStorage(storage)
        forgotten, versions = read_forgotten(storage), all_versions(storage)
        if ids:
            finding.add_rows(forgotten, versions, source, ids)
        elif source:
            finding.add_source(forgotten, storage, versions, [each.label for each in recipe.sources], source)
        finding.add_related(forgotten, storage, versions)
        store_forgotten(storage, forgotten)

        for amendment in filter(None, (amendment_of(version, forgotten) for version in versions)):
            yield _account(amendment, amend(storage, amendment, forgotten) if apply else None, apply)
        records, leftovers = _clear_journal(storage, forgotten, apply), _leftovers(storage)
        if apply:
            unfinished.remove(storage, forgotten.conversations)
            storage.delete(leftovers)
            storage.sweep()
    yield f"{'Removed' if apply else 'Would remove'} {records:,} stored replies, and {len(leftovers):,} scratch files."
    if source and not ids and source in recipe.samplings:
        yield f"Take the source {source} out of the recipe, or its runs are refused."
    yield (
        "Later runs leave these prompts out."
        if apply
        else "This was a dry run. Add --apply to do it, which can't be undone."
    )


def _account(amendment: Amendment, heir: str | None, apply: bool) -> str:
    rows = [row for gone in amendment.rows.values() for row in gone]
    prompts = len({(row["source"], row["conversation_id"]) for row in rows})
    if not amendment.leaves_rows_to_train_on:
        fate = "with no replacement, since it has no other rows to train on"
    else:
        fate = f"and {heir} has its other rows" if apply else "and written again without them"
    holds = f"{len(rows):,} row{'s' * (len(rows) > 1)} of {prompts:,} prompt{'s' * (prompts > 1)}"
    holds = holds if rows else "a quotation in its manifest"
    return f"Version {amendment.version.name} has {holds}. It {'is' if apply else 'would be'} withdrawn, {fate}."


def _clear_journal(storage: Storage, forgotten: Forgotten, apply: bool) -> int:
    count, renamed = 0, dict[str, str | None]()
    for file in journal.compact(storage):
        conversations = values(journal.read_generations(storage, file)["conversation"])
        if found := sum(conversation in forgotten.conversations for conversation in conversations):
            count += found
            renamed |= {file: store_without(storage, file, forgotten.conversations)} if apply else {}
    for key in storage.list("work/uses") if renamed else ():  # first, or `prune` could take the new files for unused
        if uses := documents.read(storage, key, Uses):
            heirs = filter(None, map(renamed.get, uses.journals))
            documents.write(storage, key, Uses(sorted({*uses.journals, *heirs})))
    storage.delete(renamed)
    return count


def _leftovers(storage: Storage) -> list[str]:
    """All else that may hold a prompt. Runs make again what they need of it."""
    versions = all_versions(storage)
    used = {
        key
        for version in versions
        for file in version.manifest.files
        for key in (shared_key(file), *derived_keys(file))
    }
    unfinished_versions = storage.folders("versions") - {version.name for version in versions}
    return [
        *(key for folder in ("work/staged", "work/damaged") for key in storage.list(folder)),
        *(key for key in storage.list(RUNS) if not PurePosixPath(key).parts[3].startswith(_WITHOUT_PROMPTS)),
        *(key for folder in (SHARED, COUNTS, LISTINGS) for key in storage.list(folder) if key not in used),
        *(key for name in unfinished_versions for key in storage.list(f"versions/{name}")),
    ]
