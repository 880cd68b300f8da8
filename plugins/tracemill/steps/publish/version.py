"""Write a version's files, and its manifest last."""

import logging
from collections import Counter
from importlib.metadata import version as installed_version

import msgspec
import numpy as np

from tracemill import scratch
from tracemill.dataset.pages import render_report
from tracemill.dataset.runs.results import Validation
from tracemill.dataset.sessions import read_session
from tracemill.dataset.state import DatasetState
from tracemill.dataset.storage import documents
from tracemill.dataset.versions import vocabulary
from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import Counts, Coverage, Manifest, SourceSummary, Uses, uses_key
from tracemill.errors import FatalError
from tracemill.recipe.fields import without_secrets
from tracemill.steps.publish.card import render_card
from tracemill.steps.publish.folder import VersionWriter
from tracemill.steps.publish.shards import rejected_shards, row_shards
from tracemill.steps.run import Run

log = logging.getLogger(__name__)

_STALE_COVERAGE = 0.01


def write_version(run: Run, validation: Validation, name: str) -> Manifest:
    folder, exports = (
        VersionWriter(run.storage, run.version_folder(name)),
        {name: EXPORTS[name] for name in run.recipe.output.exports},
    )
    counts = np.zeros(run.settings.model.vocab_size, np.int64)
    splits: Counter[str] = Counter()
    with scratch.folder() as temporary:
        for shard in row_shards(run.storage, run.chat, run.recipe, validation, temporary):
            folder.add(shard.path, shard.parquet, len(shard.rows))
            if shard.split == "train":
                counts += vocabulary.count_generated(shard.rows, len(counts))
            if shard.split:
                splits[shard.split] += len(shard.rows)
                for trainer, export in exports.items():
                    export.append(temporary / "exports" / trainer, shard.split, shard.rows)
            del shard  # before the next is built
        if not splits["train"]:
            raise FatalError("Every row fell into the validation split. Lower output.validation_share.")
        draft, coverage = _draft_vocabulary(run, counts, name)
        for trainer, export in exports.items():
            export.close(temporary / "exports" / trainer, draft)
        for path in sorted(path for path in temporary.glob("exports/**/*") if path.is_file()):
            folder.add(str(path.relative_to(temporary)), path)
    for shard in rejected_shards(run.storage, run.staged()):
        folder.add(shard.path, shard.parquet, len(shard.rows))

    manifest = _describe(run, validation, name, dict(splits), coverage)
    folder.add(vocabulary.FILE, documents.encode(draft))
    folder.add("README.md", render_card(manifest, run.recipe, run.version_folder(name)).encode())
    folder.add("report.html", render_report(run.folder, run.settings, version=name).encode())
    if not run.settings.trial:
        documents.write(run.storage, uses_key(name), Uses(validation.journals))
    manifest = msgspec.structs.replace(manifest, files=folder.files)
    return documents.write_once(run.storage, f"{run.version_folder(name)}/manifest.json", manifest)


def _draft_vocabulary(
    run: Run, counts: vocabulary.TokenCounts, name: str
) -> tuple[vocabulary.DraftVocabulary, Coverage]:
    """The first version's, since a drafter in training depends on it."""
    output = run.recipe.output
    fresh = vocabulary.commonest(counts, output.draft_vocab_size or 32000, name)
    kind = run.settings.model.parts["tokenizer"], output.draft_vocab_revision
    fixed = fresh if run.settings.trial else DatasetState(run.storage).draft_vocabulary(fresh, *kind)
    coverage = Coverage(len(fixed.ids), fixed.counted_on, fixed.coverage(counts), fresh.coverage(counts))
    if coverage.best_coverage - coverage.coverage > _STALE_COVERAGE:
        log.warning(
            "The draft vocabulary, fixed by version %s, covers %.1f%% of the generated tokens; a new one would cover "
            "%.1f%%. If no drafter depends on it, raise output.draft_vocab_revision.",
            *(fixed.counted_on, 100 * coverage.coverage, 100 * coverage.best_coverage),
        )
    return fixed, coverage


def _describe(run: Run, validation: Validation, name: str, splits: dict[str, int], coverage: Coverage) -> Manifest:
    plan, total, model = run.folder.plan(), validation.total, run.settings.model
    return Manifest(
        name=run.recipe.name,
        version=name,
        partial=total.pending > 0,
        run=run.id,
        started=run.settings.started,
        epoch=run.settings.epoch,
        tracemill=installed_version("tracemill"),
        counts=Counts(**plan.totals, published=total.published, quarantined=total.quarantined, pending=total.pending),
        splits=splits,
        statistics=total,
        replay=validation.replay,
        draft_vocab=coverage,
        sources=[
            SourceSummary(
                source.label,
                without_secrets(source.hub or source.path or ""),
                staged.revision,
                staged.shapes,
                plan.sources[source.label],
                validation.sources[source.label],
                staged.reading,
                staged.sampled,
            )
            for source, staged in zip(run.recipe.sources, run.staged(), strict=True)
        ],
        model={"identity": model.identity, **msgspec.to_builtins(model)},
        recipe=run.recipe.public(),
        spending=validation.spending,
        length_bias=validation.length_bias,
        earlier_template_kwargs=run.settings.earlier_kwargs,
        servers=[session for id_ in validation.sessions if (session := read_session(run.storage, id_))],
    )
