"""Step: choose each conversation's records, count what they hold, and apply the gates."""

import hashlib
import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import imports, journal
from tracemill.dataset.losses import describe_loss, refusal_of
from tracemill.dataset.migrations.replies import additions_to_digest
from tracemill.dataset.runs.closing import closed
from tracemill.dataset.runs.results import OutputCounts, Plan, Previous, Validation
from tracemill.dataset.state import DatasetState
from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import latest_version
from tracemill.errors import FatalError
from tracemill.model.spec import ModelSpec
from tracemill.quality.gates import failed_gates
from tracemill.quality.judged_records import JudgedRecords
from tracemill.steps.run import Run
from tracemill.steps.validate.bias import length_bias
from tracemill.steps.validate.choice import Choice, choose
from tracemill.steps.validate.samples import choose_samples
from tracemill.steps.validate.spending import Ledger
from tracemill.steps.validate.split import held_out
from tracemill.steps.validate.statistics import RowCounts, count_rows, lengths
from tracemill.storage.tables import hashes, to_parquet, values
from tracemill.wording import counted

log = logging.getLogger(__name__)

_EXPECTED_ROWS = 10  # in the validation split; with so many, an empty one is no accident
_DIGESTED_AT_ONCE = 20_000


def validate(run: Run) -> Validation:
    plan = run.folder.plan()
    choice = _choose(run, plan)
    latest = latest_version(run.storage)
    manifest = latest.manifest if latest else None
    share = run.recipe.output.validation_share
    verdicts = _by_id(choice.verdicts)
    verdicts = verdicts.append_column("held_out", pa.array(held_out(verdicts, share, latest))).drop_columns("question")
    chosen = _digest(verdicts, share, run.settings.model)
    key = run.folder.key(f"verdicts-{chosen}.parquet")
    run.storage.put(key, to_parquet(verdicts))

    conversations = {source.label: choice.conversations[source.label] for source in run.recipe.sources}
    counts = count_rows(verdicts, conversations)
    total = counts.total
    failures = _failures(run, plan, choice, counts, manifest)
    warnings: list[str] = []
    if run.settings.trial and total.published and not total.pending:  # its few rows prove little either way
        warnings = failures
        failures = []
    validation = Validation(
        verdicts=key,
        chosen=chosen,
        total=total,
        sources=counts.by_source,
        replay=choice.replay,
        functions=run.judge.user_code(),
        sessions=choice.sessions,
        journals=choice.files,
        lengths=lengths(verdicts),
        previous=Previous(manifest.version, manifest.statistics) if manifest else None,
        failures=failures,
        warnings=warnings,
        spending=choice.spending,
        length_bias=length_bias(plan, total, choice.begun),
    )
    run.folder.write("samples.json", choose_samples(run.storage, lambda: run.chat, verdicts, conversations))
    for warning in warnings:
        log.warning("The full run may fail a gate: %s", warning)
    if total.published * share >= _EXPECTED_ROWS and not pc.any(verdicts["held_out"]).as_py():
        log.warning("No row is in the validation split: most prompts open with the same question, and stay together.")
    run.folder.write("validation.json", validation)
    finished = {name: source.selected - conversations[name].pending for name, source in plan.sources.items()}
    DatasetState(run.storage).note(run.settings, finished=finished)
    if failures:
        raise FatalError("\n".join([*failures, "Nothing is published, and every generation is kept."]))
    passing = counted(total.published, "row passes", "rows pass")
    log.info("%s, %s", passing, counted(total.quarantined, "is quarantined", "are quarantined"))
    log.log(logging.WARNING if choice.replay.status == "mismatch" else logging.INFO, "Replay proof: %s", choice.replay)
    return validation


def _choose(run: Run, plan: Plan) -> Choice:
    """The records are large, and are freed when this returns."""
    journal.drain_spool(run.storage)
    records = JudgedRecords(run.storage, journal.compact(run.storage), run.judge)
    rules = run.rules(plan.mendable)
    ledger = Ledger(run)
    choice = choose(run.storage, plan.selection, records, rules=rules, recipe=run.recipe, ledger=ledger, stop=run.stop)
    run.judge.close()
    return choice


def _failures(run: Run, plan: Plan, choice: Choice, counts: RowCounts, latest: Manifest | None) -> list[str]:
    closed_because = closed(run.folder)
    did_its_sources = not any(run.settings.generates(name) and each.pending for name, each in counts.by_source.items())
    if not closed_because and plan.held_back and did_its_sources:
        closed_because = f"it was to generate only {', '.join(run.settings.generate_only)}"
    failures = failed_gates(
        run.recipe.validation,
        model=run.settings.model,
        closed_because=closed_because,
        total=counts.total,
        sources=counts.by_source,
        replay=choice.replay,
        previous=latest,
        scores={name: each.scores for name, each in choice.conversations.items()},
    )
    failures += imports.refusals(run.storage, choice.sessions)
    if latest and not counts.total.pending and not run.settings.trial:
        failures += _lost_rows(run, latest.version, counts.by_source)
    return failures


def _lost_rows(run: Run, latest: str, sources: dict[str, OutputCounts]) -> list[str]:
    """The same prompts give fewer rows when a grader breaks, or `samples` is lowered."""
    rows = Counter({name: counts.published for name, counts in sources.items()})
    loss = describe_loss(DatasetState(run.storage).expected_rows(), rows, run.recipe.max_loss, "rows", latest)
    if not loss:
        return []
    if run.settings.scheduled:
        return [refusal_of(loss)]
    log.warning("This run %s", loss)
    return []


def _by_id(tables: list[pa.Table]) -> pa.Table:
    """Empties the list, and sorts a column at a time, so that the rows are never held twice."""
    rows = pa.concat_tables(tables)
    tables.clear()
    order = np.argsort(hashes(rows["id"]), kind="stable")
    for number, field in enumerate(rows.schema):
        pa.default_memory_pool().release_unused()  # or Arrow would keep each column's copies for a while
        rows = rows.set_column(number, field, rows[number].take(order))
    return rows


def _digest(verdicts: pa.Table, share: float, model: ModelSpec) -> str:
    """Of all that shows in the published rows. Stored versions carry it, so the same rows must keep their digest."""
    result = hashlib.sha256()
    for start in range(0, len(verdicts), _DIGESTED_AT_ONCE):
        if start:
            result.update(b"\n")
        result.update(_lines(verdicts.slice(start, _DIGESTED_AT_ONCE)))
    for addition in additions_to_digest(verdicts, share, model):
        result.update(addition)
    return result.hexdigest()[:32]


def _lines(verdicts: pa.Table) -> bytes:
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
    return "\n".join(values(lines)).encode()
