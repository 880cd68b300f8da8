"""Step: write the chosen records as a version. It is whole or absent, and `latest.json` moves last.

`publish` does all that is missing, and alone makes a version visible. To spare it the bulk of the work, other processes
may first `shuffle` and then `write` each of the batches that `count_batches` has counted.
"""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain

from tracemill.dataset.keys import version_content
from tracemill.dataset.runs.results import InputCounts, Outcome, Plan, Validation
from tracemill.dataset.versions.kept_faults import kept_faults_of_run, store_kept_faults
from tracemill.dataset.versions.manifest import LATEST, PUBLISHING, File, Latest, Manifest, version_name
from tracemill.dataset.versions.reader import Version, read_version
from tracemill.dataset.versions.ready import ReadyShard
from tracemill.errors import FatalError
from tracemill.steps.publish.jobs import Division, Jobs
from tracemill.steps.publish.layout import lay_out
from tracemill.steps.publish.parcels import shuffle_job
from tracemill.steps.publish.processes import do_in_processes
from tracemill.steps.publish.projection import project
from tracemill.steps.publish.shards import ready_files, write_job
from tracemill.steps.publish.version import write_version
from tracemill.steps.run import Run
from tracemill.storage import Missing, Storage, documents
from tracemill.storage.tables import read_table
from tracemill.wording import counted

log = logging.getLogger(__name__)

_JOBS_IN_A_BATCH = 4  # fewer write jobs are not worth the start of a process
_MOST_BATCHES = 1000  # Airflow maps at most 1024 tasks


@dataclass(frozen=True)
class _Due:
    """The version that a run has validated."""

    validation: Validation
    content: str
    name: str
    folder: str  # of its jobs. It is named by the content, so that a later run of the same rows goes on from there.

    @property
    def jobs_key(self) -> str:
        return f"{self.folder}/jobs.json"


def count_batches(run: Run) -> int:
    """Divide the work, for `shuffle` and `write`. The count is 0 if there is too little to share."""
    due = _due(run)
    if _unchanged(run, due) or _is_published(run, due):
        return 0
    division = _divide(run, due, trusts_base=True)
    batches = math.ceil(len(division.jobs.writes) / _JOBS_IN_A_BATCH)
    if batches <= 1:
        return 0
    division.store_inputs(run.storage)
    documents.write(run.storage, due.jobs_key, division.jobs)
    return min(batches, _MOST_BATCHES)


def shuffle(run: Run, batch: int, batches: int) -> None:
    _do_batch(run, shuffle_job, lambda jobs: range(batch, jobs.shuffles, batches))


def write(run: Run, batch: int, batches: int) -> None:
    _do_batch(run, write_job, lambda jobs: range(batch, len(jobs.writes), batches))


def publish(run: Run, processes: int = 1) -> Outcome:
    due = _due(run)
    storage = run.storage
    name = due.name
    if run.settings.trial and (pending := due.validation.total.pending):
        _write(run, due, processes)
        note = (
            f"The trial has {counted(pending, 'prompt')} left. Replies that end early are no fair sample of lengths, "
            "so it makes no projection. Run it again, which generates only what is missing."
        )
        outcome = Outcome("trial", name, run.version_folder(name), moved_latest=False, note=note)
        log.info("The trial was stopped early, so it makes no projection.")
    elif run.settings.trial:
        projection = project(run.folder, due.validation, _write(run, due, processes))
        run.folder.write("projection.json", projection)
        outcome = Outcome("trial", name, run.version_folder(name), moved_latest=False)
        log.info("The trial is finished, and publishes nothing.")
    elif same := _unchanged(run, due):
        before = same.version
        note = _other_counts(run.folder.plan(), same)
        outcome = Outcome("unchanged", before, run.version_folder(before), moved_latest=False, note=note)
        log.info("Nothing has changed since version %s, so no new one is published. %s", before, outcome.note)
    else:
        manifest = _whole_version(run, due, processes)
        standing = documents.update(storage, LATEST, Latest, lambda old: _better(storage, old, manifest)).version
        outcome = Outcome("published", name, run.version_folder(name), moved_latest=standing == name)
        remark = "" if standing == name else f"; {LATEST} stays on {standing}, which is later or larger"
        log.info("Published %s %s%s", "the partial version" if manifest.partial else "version", name, remark)
    if not run.settings.trial:
        store_kept_faults(storage, outcome.version, kept_faults_of_run(storage, due.validation))
    storage.delete(storage.list(due.folder))
    run.folder.write("outcome.json", outcome)
    return outcome


def _due(run: Run) -> _Due:
    validation = run.folder.require("validation.json", Validation)
    if validation.failures:  # someone marked the failed task a success
        raise FatalError("\n".join(validation.failures))
    partial = validation.total.pending > 0
    content = version_content(validation.chosen, run.recipe.output, partial, run.settings.model.wrapper)
    folder = run.folder.key("publishing") if run.settings.trial else f"{PUBLISHING}/{content}"
    return _Due(validation, content, version_name(run.settings.started, content), folder)


def _unchanged(run: Run, due: _Due) -> Manifest | None:
    """The latest version, if another run has made it from the same rows."""
    latest = documents.read(run.storage, LATEST, Latest)
    if run.settings.trial or not latest or latest.version == due.name or not latest.version.endswith(due.content):
        return None
    return _if_whole(run.storage, latest.version)


def _is_published(run: Run, due: _Due) -> bool:
    return run.storage.exists(f"{run.version_folder(due.name)}/manifest.json")


def _divide(run: Run, due: _Due, trusts_base: bool = False) -> Division:
    previous = None if run.settings.trial else due.validation.previous
    base = read_version(run.storage, previous.version) if previous else None
    verdicts = read_table(run.storage, due.validation.verdicts).combine_chunks()
    output = run.recipe.output
    forms = {label: checker.fingerprint for label, checker in run.built_in_checks.items()}
    layout = lay_out(
        verdicts,
        limit=output.shard_bytes,
        seed=run.recipe.sampling.seed,
        forms=forms,
        base=base,
        trusts_base=trusts_base,
    )
    return Division(verdicts, layout, base=base, exports=output.exports, folder=due.folder)


def _do_batch(run: Run, job: Callable[[Run, Jobs, int], object], numbers: Callable[[Jobs], range]) -> None:
    due = _due(run)
    jobs = documents.read(run.storage, due.jobs_key, Jobs)
    if jobs is None:
        log.info("There is nothing to do here. The version is published, or `publish` will write all of it.")
        return
    try:
        for number in numbers(jobs):
            job(run, jobs, number)
    except Missing as error:  # another try would miss it too
        log.warning("%s The rest of this batch is left to `publish`.", error)
    if _is_published(run, due):  # meanwhile, as by `tracemill finish`
        run.storage.delete(run.storage.list(due.folder))


def _whole_version(run: Run, due: _Due, processes: int) -> Manifest:
    """An earlier attempt's version stands, unless one of its files is not whole."""
    version = read_version(run.storage, due.name)
    if version and (lost := version.lost_files()):
        files = [file for file in version.manifest.files if file.path in lost]
        run.storage.delete([f"{version.prefix}manifest.json", *map(version.key, files)])
        version = None
    if version is None:
        version = Version(run.storage, f"versions/{due.name}/", _write(run, due, processes))
        version.require_whole()
    return version.manifest


def _write(run: Run, due: _Due, processes: int) -> Manifest:
    """The work is divided anew, since the base version may have lost a shard since `count_batches`."""
    division = _divide(run, due)
    division.store_inputs(run.storage)
    jobs = division.jobs
    kept = division.kept
    del division  # and with it the verdicts
    try:
        if processes > 1 and len(jobs.writes) > _JOBS_IN_A_BATCH:
            processes = min(processes, len(jobs.writes))
            log.info("Writing the version in %s processes", processes)
            written = do_in_processes(run, jobs, processes)
        else:
            written = [write_job(run, jobs, number) for number in range(len(jobs.writes))]
        shards = [*map(ready_files(run, jobs).kept, kept), *_numbered(written, kept)]
        return write_version(run, due.validation, due.name, jobs, shards)
    except Missing:
        # Another process of this run may have published, and removed the jobs' files.
        if manifest := documents.read(run.storage, f"{run.version_folder(due.name)}/manifest.json", Manifest):
            return manifest
        raise


def _numbered(written: list[list[ReadyShard]], kept: list[File]) -> list[ReadyShard]:
    """The new shards of each stem follow those that are kept."""
    last: dict[str, int] = {}
    for file in kept:
        last[file.stem] = max(file.number, last.get(file.stem, 0))
    shards = []
    for ready in chain.from_iterable(written):
        stem = ready.shard.file.stem
        last[stem] = last.get(stem, -1) + 1
        shards.append(ready.at(f"{stem}-{last[stem]:05d}.parquet"))
    return shards


def _if_whole(storage: Storage, name: str) -> Manifest | None:
    version = read_version(storage, name)
    if version and (lost := version.lost_files()):
        log.warning("Version %s has lost %s, so a new one is built from the stored replies.", name, ", ".join(lost))
        return None
    return version.manifest if version else None


def _other_counts(plan: Plan, manifest: Manifest) -> str:
    """A note on input counts that differ from the version's. Rows that make no prompt cause no new version."""
    before = _input_totals([source.input for source in manifest.sources])
    now = _input_totals(plan.sources.values())
    other = [f"{count:,} {name}" for name, count in now.items() if count != before[name]]
    note = f"That version has the counts of its own run. This run's differ: {', '.join(other)}." if other else ""
    told = {source.name: source.input.shortfall for source in manifest.sources}
    for name, counts in plan.sources.items():
        if counts.shortfall and counts.shortfall != told.get(name):
            note += f" Source {name} has not met its target in tokens: {counts.shortfall}."
    return note.strip()


def _input_totals(sources: Collection[InputCounts]) -> dict[str, int]:
    return {
        "read": sum(counts.read for counts in sources),
        "duplicate": sum(counts.duplicate for counts in sources),
        "filtered": sum(counts.filtered - counts.not_taken for counts in sources),
        "not taken": sum(counts.not_taken for counts in sources),
        "rejected": sum(counts.rejected for counts in sources),
    }


def _better(storage: Storage, old: Latest | None, new: Manifest) -> Latest:
    """The later run's version, unless it is partial and no larger, or of an older epoch. A run may replace its own."""
    version = read_version(storage, old.version) if old else None
    if old is None or version is None:
        return Latest(new.version)
    standing = version.manifest
    if new.started < standing.started or new.epoch < standing.epoch:
        return old
    if new.partial:
        gain = new.counts.published - standing.counts.published
        # A version that has lost a file yields to its rebuilt twin.
        if gain < 0 or (gain == 0 and not version.lost_files()):
            return old
    return Latest(new.version)
