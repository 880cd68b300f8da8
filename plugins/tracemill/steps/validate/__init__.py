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
from tracemill.dataset.conversation import Finished, advance, rows_of
from tracemill.dataset.records import VERDICTS, Generation, Verdict
from tracemill.dataset.runs.closing import closed
from tracemill.dataset.runs.results import Previous, ReplaySummary, Validation
from tracemill.dataset.sessions import LEAST_TOLERANCE
from tracemill.dataset.state import DatasetState
from tracemill.dataset.storage.tables import hashes, prompts_in, read_table, to_parquet, to_table, values
from tracemill.dataset.versions.reader import latest_version
from tracemill.errors import FatalError
from tracemill.steps.run import Run
from tracemill.steps.validate.gates import failed_gates
from tracemill.steps.validate.samples import choose_samples
from tracemill.steps.validate.statistics import ConversationCounts, count_rows, lengths

log = logging.getLogger(__name__)


def _choose(run: Run) -> tuple[pa.Table, dict[str, ConversationCounts], ReplaySummary, list[str], list[str]]:
    """The verdicts, each source's counts, the replay proof, and the sessions and files that they come from."""
    journal.drain_spool(run.storage)
    index, rules = (
        journal.Index(run.storage, journal.compact(run.storage), run.checker()),
        run.rules(run.folder.plan().outgrown),
    )
    replays = {result.record: result for result in journal.read_replays(run.storage)}
    tables, sessions, files = [], set[str](), set[str]()
    proven: dict[journal.Replayed, str] = {}
    conversations: dict[str, ConversationCounts] = defaultdict(lambda: ConversationCounts(Counter()))

    def lookup(key: str) -> Sequence[Generation]:
        records = index.lookup(key)
        for record in records:
            files.add(record.file)
            if record.id in replays:
                proven[replays[record.id]] = record.session
        return records

    for key in run.folder.plan().selection:
        rows: list[Verdict] = []
        for prompt in prompts_in(read_table(run.storage, key)):
            counted = conversations[prompt.source]
            steps = [advance(prompt, sample, lookup, rules) for sample in range(rules.sampling.samples)]
            finished = [step for step in steps if isinstance(step, Finished)]
            if len(finished) < len(steps):
                counted.pending += 1
                continue
            for sample, step in enumerate(finished):
                rows += rows_of(prompt, sample, step, rules)
                sessions.update([record.session for record in step.records])
                counted.endings[step.ending] += 1
                counted.resampled += step.resampled
        tables.append(to_table(rows, VERDICTS))
    replay = _replay_summary(proven, run.recipe.validation.replay.tolerance)
    return pa.concat_tables(tables), conversations, replay, sorted(sessions), sorted(files)


def validate(run: Run) -> Validation:
    verdicts, conversations, replay, sessions, files = _choose(run)
    verdicts = verdicts.take(np.argsort(hashes(verdicts["id"]), kind="stable"))
    chosen = _digest(verdicts)
    key = run.folder.key(f"verdicts-{chosen}.parquet")
    run.storage.put(key, to_parquet(verdicts))
    total, by_source = count_rows(verdicts, {s.label: conversations[s.label] for s in run.recipe.sources})
    latest = version.manifest if (version := latest_version(run.storage)) else None
    failures = failed_gates(
        run.recipe.validation, run.settings.model, closed(run.folder), total, by_source, replay, latest
    )
    warnings = list[str]()
    if run.settings.trial and total.published and not total.pending:  # its few rows prove little either way
        failures, warnings = [], failures
    previous = Previous(latest.version, latest.statistics) if latest else None
    validation = Validation(
        key, chosen, total, by_source, replay, sessions, files, lengths(verdicts), previous, failures, warnings
    )
    run.folder.write("samples.json", choose_samples(run.storage, lambda: run.chat, verdicts))
    for warning in warnings:
        log.warning("The full run may fail a gate: %s", warning)
    if (count := total.faults.get("prompt_incomplete")) and "prompt_incomplete" not in run.recipe.validation.checks:
        log.warning(
            "%s rows from an earlier release have a part in `messages` that the chat template left out of their ids. "
            "The ids are exact, and the rows stay. Set validate.checks.prompt_incomplete to quarantine or keep.",
            f"{count:,}",
        )
    run.folder.write("validation.json", validation)
    DatasetState(run.storage).note(
        run.settings,
        finished={
            name: counts.selected - conversations[name].pending for name, counts in run.folder.plan().sources.items()
        },
    )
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
