"""Step: choose the prompts, find what storage lacks, and cut that into chunks."""

import logging
import math
import uuid
from collections import Counter
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import imports, journal
from tracemill.dataset.journal import unfinished
from tracemill.dataset.keys import mode_tag
from tracemill.dataset.makers import drop_idle_makers
from tracemill.dataset.origins import note_origins
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.runs.results import Plan, Staged
from tracemill.dataset.runs.targets import Target
from tracemill.dataset.state import DatasetState, fingerprints
from tracemill.errors import FatalError
from tracemill.model import families
from tracemill.quality.judged_records import JudgedRecords
from tracemill.recipe import Recipe
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS
from tracemill.steps.plan.capacity import chunk_size, mendable
from tracemill.steps.plan.chunks import write_chunks
from tracemill.steps.plan.guard import guard_against_loss, guard_against_redoing, guard_kept_sources
from tracemill.steps.plan.order import in_order, may_sort_by_length, sorted_stretch
from tracemill.steps.plan.references import check_references
from tracemill.steps.plan.selection import select
from tracemill.steps.plan.targets import Targets, report
from tracemill.steps.plan.work import find_missing
from tracemill.steps.run import Run
from tracemill.storage.hold import live_holder
from tracemill.wording import counted

log = logging.getLogger(__name__)


def plan(run: Run) -> Plan:
    if stored := run.folder.read("plan.json", Plan):
        return stored
    storage, recipe, settings = run.storage, run.recipe, run.settings
    journal.drain_spool(storage)
    journal_files = journal.compact(storage)
    records = JudgedRecords(storage, journal_files, run.judge)
    index = records.index
    unfinished.tidy(storage, records.checked, index.retired)

    # A folder of its own, so that a rival attempt at this step can't mix its files with ours.
    folder = run.folder.key(f"plan-{uuid.uuid4().hex[:8]}")
    staged = run.staged()
    to_mend = mendable(storage, recipe, settings.model, run.servers, index)
    rules = run.rules(to_mend)
    targets = Targets(run, records, rules)
    selection = select(storage, recipe, settings, staged, replies=index.replies, folder=folder, targets=targets)
    if not selection.prompts:
        raise FatalError("No prompt is left after filters and de-duplication. Check the recipe's sources.")
    selected = Counter({label: counts.selected for label, counts in selection.counts.items()})
    note_origins(storage, selection.prompts)

    # A source with a target may so far take too few prompts to tell by.
    files = selection.files | {each.source: each.parts[:1] for each in staged if each.source in targets.by_source}
    check_references(storage, recipe.sources, list(chain(*files.values())), run.judge, run.stop)
    records.judge_all(partial(prompts_of, storage, selection.prompts), rules, run.stop)
    missing = find_missing(storage, selection.prompts, records, rules, generates=settings.generates)

    state = DatasetState(storage)
    notes = state.notes()
    published = state.published_selection()
    had = Counter(notes.finished) | state.published_prompts()
    if published:
        had |= state.selected_in(published)
    in_the_end, begun = _in_the_end(selected, selected - missing.fresh, targets.by_source, had)
    fresh = in_the_end - begun
    now = _fingerprints(run, staged, index.retired)
    if not settings.trial:
        guard_against_loss(recipe, settings.scheduled, state, in_the_end)
    guard_kept_sources(settings, state, in_the_end, fresh)
    guard_against_redoing(recipe, settings, state, now, begun, fresh, missing.has_wrong_prompts)
    targets.keep_orders()
    _warn_of_unparsed_calls(run)

    left = len(missing.work.place)
    long_first = may_sort_by_length(recipe)
    size = chunk_size(recipe, run.servers, left)
    may_grow = bool(targets.by_source) and not settings.trial
    chunks = write_chunks(
        storage,
        selection.prompts,
        missing.work,
        order=in_order(missing.work, index.replies, long_first, selection.ranks),
        least_size=size,
        folder=folder,
        after=0 if may_grow else None,
    )
    # Not beside another run, whose server may have only just passed preflight.
    if (chunks or imports.waiting(storage)) and not live_holder(storage, trial=not settings.trial):
        drop_idle_makers(storage, settings.model, _sessions_with_replies(index) | unfinished.sessions(storage))
    in_chunks = counted(len(chunks), "chunk")
    log.info("%s selected, %s with work left, in %s", counted(selected.total(), "prompt"), f"{left:,}", in_chunks)
    if not settings.trial:
        report(targets.by_source, selection.counts)
    state.note(
        settings,
        limits={},
        selected=notes.selected | selected,
        finished=dict(begun),
        fingerprints=now,
        sampled=sorted({*notes.sampled, *(each.source for each in staged if each.sampled)}),
    )
    planned = Plan(
        sources=selection.counts,
        selection=selection.prompts,
        chunks=chunks,
        journals=journal_files,
        mendable=to_mend,
        long_first=sorted_stretch(left) if long_first else 0,
        held_back=dict(missing.held_back),
        duplicates=selection.duplicates,
        targets=targets.by_source,
        lanes=_lanes(recipe, targets.by_source, len(chunks), size) if may_grow else 0,
    )
    return run.folder.write_once("plan.json", planned)


def _in_the_end(
    selected: Counter[str], begun: Counter[str], targets: dict[str, Target], had: Counter[str]
) -> tuple[Counter[str], Counter[str]]:
    """The selected and the begun prompts, if each source that is short of its target takes as many as it `had`."""
    still_open = {label: target for label, target in targets.items() if target.open}
    begun = begun | Counter({label: target.begun for label, target in still_open.items()})
    to_come = Counter({label: min(had[label], target.at_most) for label, target in still_open.items()})
    # Not with `|`, which would drop a source that has no prompts.
    return Counter({label: max(count, begun[label], to_come[label]) for label, count in selected.items()}), begun


def _lanes(recipe: Recipe, targets: dict[str, Target], chunks: int, size: int) -> int:
    """As many as could have work at once."""
    still_open = [target for target in targets.values() if target.open]
    most_chunks = chunks + sum(math.ceil(target.at_most / size) for target in still_open)
    if any(target.to_read for target in still_open):
        most_chunks += 1
    return min(most_chunks, recipe.generate.parallel_chunks or MOST_PARALLEL_CHUNKS)


def _fingerprints(run: Run, staged: list[Staged], retired: set[str]) -> dict[str, str]:
    """Of all that could explain why stored replies no longer count."""
    inputs = {"the discarded sessions": sorted(retired)}
    for each in staged:
        inputs[f"source {each.source}"] = each.parts
    for source in run.recipe.sources:
        inputs[f"the own settings of source {source.label}"] = [mode_tag(source)]
    return fingerprints(run.settings.model, run.recipe.sampling.seed, run.settings.epoch, inputs)


def _sessions_with_replies(index: journal.Index) -> set[str]:
    with_tokens = index.replies.filter(pc.greater(index.replies["output_tokens"], 0))
    return set(pc.unique(with_tokens["session"].cast(pa.string())).to_pylist())


def _warn_of_unparsed_calls(run: Run) -> None:
    launch = run.recipe.server.launch
    launch_args = launch.args if launch else {}
    if launch_args.get("tool_call_parser", families.named(run.settings.model.family).tool_parser):
        return
    if count := run.folder.prompts_with_tools():
        if launch:
            fix = "Name SGLang's parser for this model in server.launch.args.tool_call_parser"
        else:
            fix = "The server must have been started with --tool-call-parser, which preflight checks"
        log.warning(
            "%s tools, and tracemill knows no tool parser for this model. Without one, each reply that "
            "calls a tool is quarantined as tool_call_invalid. %s.",
            counted(count, "prompt has", "prompts have"),
            fix,
        )
