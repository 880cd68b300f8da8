"""Step: write the chosen records as a version. It is whole or absent, and `latest.json` moves last."""

import logging

from tracemill.dataset.keys import version_content
from tracemill.dataset.runs.results import Outcome, Run, Validation
from tracemill.dataset.storage import Storage, documents
from tracemill.dataset.versions.manifest import LATEST, Latest, Manifest, lost_files, read_manifest, version_name
from tracemill.errors import FatalError
from tracemill.steps.publish.projection import project
from tracemill.steps.publish.version import write_version

log = logging.getLogger(__name__)


def publish(run: Run) -> Outcome:
    validation = run.require("validation.json", Validation)
    if validation.failures:  # someone marked the failed task a success
        raise FatalError("\n".join(validation.failures))
    storage, partial = run.storage, validation.total.pending > 0
    content = version_content(validation.chosen, run.recipe.output, partial, run.settings.model.wrapper)
    name = version_name(run.settings.started, content)

    latest = documents.read(storage, LATEST, Latest)
    before = latest.version if latest else ""
    if run.settings.trial:
        projection = project(run, validation, write_version(run, validation, name))
        run.write("projection.json", projection)
        outcome = Outcome("trial", name, run.version_folder(name), moved_latest=False)
        log.info("The trial is finished, and publishes nothing. The full run: %s", projection)
    elif before != name and before.endswith(content) and (same := _if_whole(storage, before)):
        outcome = Outcome("unchanged", before, run.version_folder(before), False, _other_counts(run, same))
        log.info("Nothing has changed since version %s, so no new one is published. %s", before, outcome.note)
    else:
        manifest = read_manifest(storage, name) or write_version(run, validation, name)
        standing = documents.update(storage, LATEST, Latest, lambda old: _better(storage, old, manifest)).version
        outcome = Outcome("published", name, run.version_folder(name), moved_latest=standing == name)
        remark = "" if standing == name else f"; {LATEST} stays on {standing}, which is later or larger"
        log.info("Published %s %s%s", "the partial version" if partial else "version", name, remark)
    if not partial:
        run.note(complete_epoch=run.settings.epoch)
    run.write("outcome.json", outcome)
    return outcome


def _if_whole(storage: Storage, version: str) -> Manifest | None:
    manifest = read_manifest(storage, version)
    if manifest and (lost := lost_files(storage, manifest)):
        log.warning("Version %s has lost %s, so a new one is built from the stored replies.", version, ", ".join(lost))
        return None
    return manifest


def _other_counts(run: Run, manifest: Manifest) -> str:
    """Rows that never become prompts change no version."""
    now = {name: count for name, count in run.plan().totals.items() if name != "selected"}
    other = [f"{count:,} {name}" for name, count in now.items() if count != getattr(manifest.counts, name)]
    return f"That version has the counts of its own run. This run's differ: {', '.join(other)}." if other else ""


def _better(storage: Storage, old: Latest | None, new: Manifest) -> Latest:
    """The later run's version, unless it is partial and no larger. A run may replace its own."""
    standing = read_manifest(storage, old.version) if old else None
    if old is None or standing is None:
        return Latest(new.version)
    smaller = new.partial and new.counts.published <= standing.counts.published
    if smaller and new.counts.published == standing.counts.published and lost_files(storage, standing):
        smaller = False  # it is the rebuilt one
    return old if smaller or new.started < standing.started else Latest(new.version)
