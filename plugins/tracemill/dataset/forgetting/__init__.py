"""Remove rows or a source for good, as for a takedown: from the versions, from all of `work/`, and from later runs."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from tracemill import scratch
from tracemill.dataset import journal
from tracemill.dataset.forgetting import finding
from tracemill.dataset.forgetting.amending import Amendment, amend, amendment_of, quotations
from tracemill.dataset.forgetting.overlaps import Overlaps, settle_overlaps
from tracemill.dataset.forgetting.replies import find_replies
from tracemill.dataset.forgetting.sightings import all_sightings, distinct, having
from tracemill.dataset.journal import unfinished
from tracemill.dataset.migrations.takedowns import UnmarkedPrompts
from tracemill.dataset.origins import remove_origins
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.folder import RUNS, RunFolder
from tracemill.dataset.state import DATASET
from tracemill.dataset.tombstones import read_forgotten, store_forgotten
from tracemill.dataset.versions.load import unload
from tracemill.dataset.versions.manifest import COUNTS, LATEST, LISTINGS, PUBLISHING, SHARED, derived_keys, shared_key
from tracemill.dataset.versions.reader import all_versions
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.storage import Storage, StorageError, open_storage
from tracemill.storage.dry import DryStorage
from tracemill.storage.hold import runs_kept_out
from tracemill.wording import counted

_WITHOUT_PROMPTS = ("settings.json", "outcome.json", "closed.json", "announced-")  # of a run's files


def forget(
    recipe: Recipe,
    connections: Connections,
    source: str | None,
    ids: Sequence[str],
    apply: bool,
    overlaps: Overlaps | None = None,
) -> Iterator[str]:
    """Yields an account of what it does, or would do. If it is interrupted, the same call completes it."""
    if not source and not ids:
        raise UsageError("Name what is to be forgotten: rows with --id, or a whole source with --source.")
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    if not storage.exists(DATASET) and not storage.exists(LATEST):
        raise UsageError(f"Nothing is stored at {storage.uri}, so there is nothing to forget.")
    if not apply:
        yield from _forget(DryStorage(storage), recipe, source, ids, apply, overlaps)
        yield "This was a dry run. Add --apply to do it, which can't be undone."
        return
    with runs_kept_out(storage, "forget") as kept_out:
        if kept_out.rival:
            raise FatalError(
                f"{kept_out.rival.name} is under way. Let it end, or end it with `tracemill finish`; then try again."
            )
        journal.drain_spool(kept_out.storage)
        yield from _forget(kept_out.storage, recipe, source, ids, apply, overlaps)
    yield "Later runs leave these rows out."


def _forget(
    storage: Storage, recipe: Recipe, source: str | None, ids: Sequence[str], apply: bool, overlaps: Overlaps | None
) -> Iterator[str]:
    """Each part is removed before the parts that are needed to find it again."""
    forgotten = read_forgotten(storage)
    before = set(forgotten.conversations)
    versions = all_versions(storage)
    unmarked = UnmarkedPrompts(storage, versions, recipe)
    sightings = all_sightings(storage, versions, unmarked)
    remarks: list[str] = []
    if ids:
        remarks += finding.add_rows(forgotten, sightings, source, ids)
    elif source:
        listed = [*recipe.samplings, *(each.name for version in versions for each in version.manifest.sources)]
        finding.add_source(forgotten, sightings, listed, source)
        if source in recipe.samplings:
            remarks.append(f"Take the source {source} out of the recipe, or its runs are refused.")
    finding.add_other_forms(forgotten, sightings)
    gone = having(sightings, conversation=forgotten.conversations - before)
    remarks += settle_overlaps(forgotten, sightings, gone, overlaps)
    survivors = finding.survivors(sightings, forgotten)
    remarks += finding.lookalikes(gone, survivors, forgotten)
    replies = find_replies(storage, forgotten.conversations, survivors)
    quoted = quotations(versions, forgotten, replies.traces())
    quoted |= unmarked.examples_of(having(sightings, conversation=forgotten.conversations), replies.traces())
    listings = distinct(having(sightings, conversation=forgotten.conversations), "listing")

    store_forgotten(storage, forgotten)
    for version in versions:
        if amendment := amendment_of(version, forgotten, quoted, listings):
            heir = amend(storage, amendment, forgotten) if apply else None
            yield _account(amendment, heir, apply)
    leftovers = _leftovers(storage)
    if apply:
        replies.remove()
        unfinished.keep_only(storage, distinct(survivors, "conversation"))
        remove_origins(storage, forgotten.conversations)
        _close_unfinished_runs(storage)
        storage.delete(leftovers)
        unload(storage)
        storage.sweep()
        scratch.sweep_folders()  # a killed publish leaves a shard there
    verb = "Removed" if apply else "Would remove"
    yield f"{verb} {counted(replies.unshared, 'stored reply')}, and {counted(len(leftovers), 'scratch file')}."
    yield from _old_copies(storage, apply)
    yield from remarks


def _old_copies(storage: Storage, apply: bool) -> Iterator[str]:
    try:
        count = storage.old_copies(remove=apply)
    except StorageError as error:
        yield (
            f"If the bucket keeps object versions, THE ROWS REMAIN in the old ones below {storage.uri}. To remove "
            f"those, repeat this with the rights s3:ListBucketVersions and s3:DeleteObjectVersion. The cause: {error}"
        )
        return
    if count:
        verb = "were removed" if apply else "would be removed too"
        yield f"The bucket keeps object versions. The old ones below {storage.uri} {verb}: {count:,}."


def _account(amendment: Amendment, heir: str | None, apply: bool) -> str:
    rows = [row for gone in amendment.rows.values() for row in gone]
    prompts = len({(row["source"], row["conversation_id"]) for row in rows})
    if not amendment.leaves_rows_to_train_on:
        fate = "with no replacement, since it has no other rows to train on"
    elif apply:
        fate = f"and {heir} has its other rows"
    else:
        fate = "and written again without them"
    holds = f"{counted(len(rows), 'row')} of {counted(prompts, 'prompt')}" if rows else "a quotation in its manifest"
    if amendment.rejected and not rows:
        holds = counted(len(amendment.rejected), "rejected row")
    return f"Version {amendment.version.name} has {holds}. It {'is' if apply else 'would be'} withdrawn, {fate}."


def _close_unfinished_runs(storage: Storage) -> None:
    """They lose their plans with the leftovers, so none of them can be tried again."""
    for run in (RunFolder(storage, name) for name in storage.folders(RUNS)):
        if not storage.exists(run.key("outcome.json")):
            close_run(run, "`tracemill forget` has removed its plan")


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
        *(key for folder in ("work/staged", "work/damaged", PUBLISHING) for key in storage.list(folder)),
        *(key for key in storage.list(RUNS) if not PurePosixPath(key).parts[3].startswith(_WITHOUT_PROMPTS)),
        *(key for folder in (SHARED, COUNTS, LISTINGS) for key in storage.list(folder) if key not in used),
        *(key for name in unfinished_versions for key in storage.list(f"versions/{name}")),
    ]
