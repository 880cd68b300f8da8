"""Write a version's files, and its manifest last."""

import logging
from importlib.metadata import version as installed_version

import msgspec

from tracemill.dataset.makers import mixture
from tracemill.dataset.records import REJECTED
from tracemill.dataset.runs.results import Validation
from tracemill.dataset.sessions import read_session
from tracemill.dataset.state import DatasetState
from tracemill.dataset.versions.card import render_card
from tracemill.dataset.versions.manifest import (
    DUPLICATED,
    Counts,
    Coverage,
    Manifest,
    SourceSummary,
    Uses,
    file_order,
    rows_by_split,
    uses_key,
)
from tracemill.dataset.versions.privacy import Privacy
from tracemill.dataset.versions.ready import ReadyShard
from tracemill.dataset.versions.writer import VersionWriter
from tracemill.digest import digest
from tracemill.errors import FatalError
from tracemill.recipe.fields import without_secrets
from tracemill.steps.publish.jobs import Jobs
from tracemill.steps.publish.shards import ready_files
from tracemill.steps.run import Run
from tracemill.storage import documents
from tracemill.storage.tables import read_table, to_parquet
from tracemill.trainers import vocabulary
from tracemill.web import render_report

log = logging.getLogger(__name__)

_STALE_COVERAGE = 0.01


def write_version(run: Run, validation: Validation, name: str, jobs: Jobs, shards: list[ReadyShard]) -> Manifest:
    storage = run.storage
    if standing := documents.read(storage, f"{run.version_folder(name)}/manifest.json", Manifest):
        return standing  # another process of this run was quicker
    output = run.recipe.output
    if run.settings.trial:
        output = output.model_copy(update={"share_files": False})
    splits = rows_by_split([ready.shard.file for ready in shards])
    if "train" not in splits:
        raise FatalError("Every row fell into the validation split. Lower output.validation_share.")
    _clear_another_layout(run, name, shards)
    folder = VersionWriter(storage, run.version_folder(name), output)
    # These first. A link keeps its file's age, and `prune` takes a folder of old files for an abandoned one.
    rejected = [part for staged in run.staged() for part in staged.rejected_parts]
    tables = (read_table(storage, part).select(REJECTED.names) for part in rejected)
    for number, table in enumerate(tables if rejected else [REJECTED.empty_table()]):
        folder.add(f"rejected/part-{number:05d}.parquet", to_parquet(table), len(table))
    for number, key in enumerate(run.folder.plan().duplicates):
        table = read_table(storage, key)
        folder.add(f"{DUPLICATED}-{number:05d}.parquet", to_parquet(table), len(table))
    folder.add_shards(shards)
    counts = ready_files(run, jobs).token_counts([each.shard for each in shards if each.shard.file.split == "train"])
    draft, coverage = _draft_vocabulary(run, counts, name, partial=validation.total.pending > 0)
    folder.add_export_vocabularies(draft)

    manifest = Privacy(run.settings.recipe).manifest(_describe(run, validation, name, splits, coverage))
    folder.add(vocabulary.FILE, documents.encode(draft))
    card = render_card(msgspec.structs.replace(manifest, files=folder.files), run.recipe.uri, run.version_folder(name))
    folder.add("README.md", card.encode())
    folder.add("report.html", render_report(run.folder, run.settings, version=name).encode())
    if not run.settings.trial:
        documents.write(run.storage, uses_key(name), Uses(validation.journals))
    manifest = msgspec.structs.replace(manifest, files=sorted(folder.files, key=file_order))
    return documents.write_once(run.storage, f"{run.version_folder(name)}/manifest.json", manifest)


def _clear_another_layout(run: Run, name: str, shards: list[ReadyShard]) -> None:
    """An earlier attempt's files stand, unless it gave the same paths other bytes, as it does from another base."""
    key = run.folder.key(f"layout-{name}")
    files = [stored.file for ready in shards for stored in (ready.shard, *ready.exports.values())]
    ours = digest([file.sha256 for file in files]).encode()
    if not run.storage.create(key, ours) and run.storage.get(key) != ours:
        run.storage.delete(run.storage.list(run.version_folder(name)))
        run.storage.put(key, ours)


def _draft_vocabulary(
    run: Run, counts: vocabulary.TokenCounts, name: str, partial: bool
) -> tuple[vocabulary.DraftVocabulary, Coverage]:
    """The vocabulary of the first complete version, since a drafter in training depends on it."""
    output = run.recipe.output
    fresh = vocabulary.commonest(counts, output.draft_vocab_size or 32000, name)
    fixed = fresh
    if not run.settings.trial:
        fixed = DatasetState(run.storage).draft_vocabulary(
            fresh,
            tokenizer=run.settings.model.parts["tokenizer"],
            revision=output.draft_vocab_revision,
            partial=partial,
        )
    coverage = Coverage(
        size=len(fixed.ids),
        counted_on=fixed.counted_on,
        coverage=fixed.coverage(counts),
        best_coverage=fresh.coverage(counts),
    )
    if coverage.best_coverage - coverage.coverage > _STALE_COVERAGE:
        log.warning(
            "The draft vocabulary, fixed by version %s, covers %.1f%% of the generated tokens; a new one would cover "
            "%.1f%%. If no drafter depends on it, raise output.draft_vocab_revision.",
            fixed.counted_on,
            100 * coverage.coverage,
            100 * coverage.best_coverage,
        )
    return fixed, coverage


def _describe(run: Run, validation: Validation, name: str, splits: dict[str, int], coverage: Coverage) -> Manifest:
    plan = run.folder.plan()
    total = validation.total
    model = run.settings.model
    return Manifest(
        name=run.recipe.name,
        version=name,
        partial=total.pending > 0,
        run=run.id,
        started=run.settings.started,
        epoch=run.settings.epoch,
        tracemill=installed_version("tracemill"),
        counts=Counts(
            **plan.totals,
            published=total.published,
            quarantined=total.quarantined,
            pending=total.pending,
            low_score=total.low_score,
        ),
        splits=splits,
        statistics=total,
        replay=validation.replay,
        draft_vocab=coverage,
        sources=[
            SourceSummary(
                name=source.label,
                origin=without_secrets(source.hub or source.path or ""),
                revision=staged.revision,
                shapes=staged.shapes,
                input=plan.sources[source.label],
                output=validation.sources[source.label],
                reading=staged.reading,
                sampled=staged.sampled,
            )
            for source, staged in zip(run.recipe.sources, run.staged(), strict=True)
        ],
        model={"identity": model.identity, **msgspec.to_builtins(model)},
        recipe=run.recipe.public(),
        spending=validation.spending,
        length_bias=validation.length_bias,
        functions=validation.functions,
        earlier_template_kwargs=run.settings.earlier_kwargs,
        servers=[session for id_ in validation.sessions if (session := read_session(run.storage, id_))],
        mixed=mixture(run.storage, model, validation.sessions),
    )
