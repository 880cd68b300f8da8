"""Step: choose each conversation's records, count what they hold, and apply the gates."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.conversation import Finished, Rules, advance, rows_of
from tracemill.dataset.records import VERDICTS, Generation, Verdict
from tracemill.dataset.runs.results import Previous, ReplaySummary, Run, Validation
from tracemill.dataset.storage.tables import hashes, prompts_in, read_table, to_parquet, to_table, values
from tracemill.dataset.versions.manifest import latest_manifest
from tracemill.errors import FatalError
from tracemill.servers.preflight.scoring import LEAST_TOLERANCE
from tracemill.steps.validate.gates import failed_gates
from tracemill.steps.validate.samples import choose_samples
from tracemill.steps.validate.statistics import Course, count_rows, lengths

log = logging.getLogger(__name__)


def _choose(run: Run) -> tuple[pa.Table, dict[str, Course], ReplaySummary, list[str], list[str]]:
    """The verdicts, each source's course, the replay proof, and the sessions and files that they come from."""
    journal.drain_spool(run.storage)
    index, rules = journal.Index(run, journal.compact(run.storage)), Rules(run)
    replays = {result.record: result for result in journal.read_replays(run.storage)}
    tables, sessions, files = [], set[str](), set[str]()
    proven: dict[journal.Replayed, str] = {}
    courses: dict[str, Course] = defaultdict(lambda: Course(Counter()))

    def lookup(key: str) -> Sequence[Generation]:
        records = index.lookup(key)
        for record in records:
            files.add(record.file)
            if record.id in replays:
                proven[replays[record.id]] = record.session
        return records

    for key in run.plan().selection:
        rows: list[Verdict] = []
        for prompt in prompts_in(read_table(run.storage, key)):
            course = courses[prompt.source]
            steps = [advance(prompt, sample, lookup, rules) for sample in range(rules.sampling.samples)]
            finished = [step for step in steps if isinstance(step, Finished)]
            if len(finished) < len(steps):
                course.pending += 1
                continue
            for sample, step in enumerate(finished):
                rows += rows_of(prompt, sample, step, rules)
                sessions.update([record.session for record in step.records])
                course.endings[step.ending] += 1
                course.resampled += step.resampled
        tables.append(to_table(rows, VERDICTS))
    replay = _replay_summary(proven, run.recipe.validation.replay.tolerance)
    return pa.concat_tables(tables), courses, replay, sorted(sessions), sorted(files)


def validate(run: Run) -> Validation:
    verdicts, courses, replay, sessions, files = _choose(run)
    verdicts = verdicts.take(np.argsort(hashes(verdicts["id"]), kind="stable"))
    chosen = _digest(verdicts)
    key = run.key(f"verdicts-{chosen}.parquet")
    run.storage.put(key, to_parquet(verdicts))
    total, by_source = count_rows(verdicts, {s.label: courses[s.label] for s in run.recipe.sources})
    latest = latest_manifest(run.storage)
    failures, warnings = failed_gates(run, total, by_source, replay, latest), list[str]()
    if run.settings.trial and total.published and not total.pending:  # its few rows prove little either way
        failures, warnings = [], failures
    previous = Previous(latest.version, latest.statistics) if latest else None
    validation = Validation(
        key, chosen, total, by_source, replay, sessions, files, lengths(verdicts), previous, failures, warnings
    )
    run.write("samples.json", choose_samples(run, verdicts))
    for warning in warnings:
        log.warning("The full run may fail a gate: %s", warning)
    if (count := total.faults.get("prompt_incomplete")) and "prompt_incomplete" not in run.recipe.validation.checks:
        log.warning(
            "%s rows from an earlier release have a part in `messages` that the chat template left out of their ids. "
            "The ids are exact, and the rows stay. Set validate.checks.prompt_incomplete to quarantine or keep.",
            f"{count:,}",
        )
    run.write("validation.json", validation)
    run.note(finished={name: counts.selected - courses[name].pending for name, counts in run.plan().sources.items()})
    if failures:
        raise FatalError("\n".join([*failures, "Nothing is published, and every generation is kept."]))
    log.info("%s rows pass, %s are quarantined", f"{total.published:,}", f"{total.quarantined:,}")
    log.log(logging.WARNING if replay.status == "mismatch" else logging.INFO, "Replay proof: %s", replay)
    return validation


def _replay_summary(sessions: dict[journal.Replayed, str], given: float | None) -> ReplaySummary:
    """It shows the distance and tolerance of the row that is furthest out for its server."""
    if not sessions:
        return ReplaySummary("not checked", given or LEAST_TOLERANCE)
    doubted = sorted({session for result, session in sessions.items() if result.distance > result.limit(given)})
    worst = max(sessions, key=lambda result: result.distance / result.limit(given))
    status: Literal["mismatch", "agrees"] = "mismatch" if doubted else "agrees"
    tokens = sum(result.tokens for result in sessions)
    return ReplaySummary(status, worst.limit(given), len(sessions), tokens, worst.distance, doubted)


def _digest(verdicts: pa.Table) -> str:
    """Of all that shows in the published rows."""
    # A request that fails in every run gets a new record each time, which is no change worth a version.
    record = pc.if_else(pc.equal(verdicts["finish_reason"], "failed"), "", verdicts["record"])
    lines = pc.binary_join_element_wise(
        *(verdicts[name] for name in ("id", "source", "source_id")),
        record,
        pc.cast(verdicts["output_tokens"], pa.string()),
        pc.cast(verdicts["reasoning_tokens"], pa.string()),
        pc.binary_join(verdicts["reasons"], ","),
        "\x1f",
    )
    return hashlib.sha256("\n".join(values(lines)).encode()).hexdigest()[:32]
