"""Plan a run again, so that its sources with `tokens` take what their finished replies show them to need."""

import uuid
from functools import partial

from msgspec.structs import replace

from tracemill.dataset import journal
from tracemill.dataset.origins import note_origins
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.runs.results import Plan
from tracemill.dataset.state import DatasetState
from tracemill.quality.judged_records import JudgedRecords
from tracemill.steps.plan.capacity import chunk_size
from tracemill.steps.plan.chunks import write_chunks
from tracemill.steps.plan.order import in_order
from tracemill.steps.plan.selection import select
from tracemill.steps.plan.targets import Targets, report
from tracemill.steps.plan.work import find_missing
from tracemill.steps.run import Run
from tracemill.storage import documents


def plan_further(run: Run, old: Plan, finished: set[int]) -> None:
    """Add chunks for the work that no chunk has yet. `finished` has the indices of those that are finished."""
    new = _again(run, old, finished)

    def replaced(now: Plan | None) -> Plan:
        """Another task may have been quicker, or `tracemill finish` may have settled the plan."""
        return now if now and now != old else new

    if documents.update(run.storage, run.folder.key("plan.json"), Plan, replaced) != new:
        return
    run.storage.delete([key for key in (*old.selection, *old.duplicates) if key.startswith(run.folder.key("plan-"))])
    state = DatasetState(run.storage)
    selected = {label: counts.selected for label, counts in new.sources.items()}
    state.note(run.settings, selected=state.notes().selected | selected)
    if len(new.chunks) > len(old.chunks):
        report({label: target for label, target in new.targets.items() if target.open}, new.sources)


def settle(run: Run) -> None:
    """Step: once the run generates no more, fix what each source with `tokens` takes. It comes before validation."""
    plan = run.folder.plan()
    if plan.targets and not run.settings.trial:
        plan = _again(run, plan, finished=None)
        run.folder.write("plan.json", plan)
        if plan.chunks:  # else the first plan has said the same
            report({label: target for label, target in plan.targets.items() if not target.open}, plan.sources)


def _again(run: Run, old: Plan, finished: set[int] | None) -> Plan:
    """Without `finished`, the plan gets no more chunks."""
    storage = run.storage
    journal.drain_spool(storage)
    records = JudgedRecords(storage, journal.compact(storage), run.judge)
    replies = records.index.replies
    rules = run.rules(old.mendable)
    targets = Targets(run, records, rules, last=finished is None)
    folder = run.folder.key(f"plan-{uuid.uuid4().hex[:8]}")
    selection = select(
        storage, run.recipe, run.settings, run.staged(), replies=replies, folder=folder, targets=targets, quiet=True
    )
    targets.keep_orders()
    note_origins(storage, selection.prompts)
    plan = replace(
        old,
        sources=selection.counts,
        selection=selection.prompts,
        duplicates=selection.duplicates,
        targets=targets.by_source,
        finished_chunks=None if finished is None else len(finished),
    )
    if finished is None:
        return plan

    records.judge_all(partial(prompts_of, storage, selection.prompts), rules, run.stop)
    missing = find_missing(storage, selection.prompts, records, rules, generates=run.settings.generates)
    unfinished = [chunk.prompts for chunk in old.chunks if chunk.index not in finished]
    work = missing.work.without(prompts_of(storage, unfinished), rules)
    chunks = write_chunks(
        storage,
        selection.prompts,
        work,
        order=in_order(work, replies, long_first=False, ranks=selection.ranks),
        least_size=chunk_size(run.recipe, run.servers, len(work.place)),
        folder=folder,
        after=len(old.chunks),
    )
    return replace(plan, chunks=[*old.chunks, *chunks], held_back=dict(missing.held_back))
