"""Step: read one source into normalised prompts and rejected rows, unless it is staged already."""

import logging
from itertools import chain

from tracemill.dataset.imports import is_import
from tracemill.dataset.runs.closing import closed
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.sessions import session_ids
from tracemill.dataset.state import DatasetState
from tracemill.dataset.tombstones import Forgotten, read_forgotten
from tracemill.digest import digest
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import Source
from tracemill.sources.places.locate import Located, locate
from tracemill.steps.run import Run
from tracemill.steps.stage.benchmarks import Benchmarks
from tracemill.steps.stage.extent import extent_of, limits_to_read
from tracemill.steps.stage.modes import RowModes
from tracemill.steps.stage.scripts import benchmark_scripts
from tracemill.steps.stage.stager import Stager
from tracemill.storage import Storage, documents
from tracemill.wording import counted

log = logging.getLogger(__name__)

# Raise this when the same file would stage differently, so that sources are read again.
_REVISION = 6
_CHOSEN_BY_PLAN = {"limit", "tokens", "shuffle", "seed", "top_up", "up_to"}
_USED_LATER = {"sampling", "template_kwargs", "grade", "keep_replies"}
_WHOLE = "staged"  # the name of the document for a source that was read to its end, in order
_LOGGED_CHARS = 300


def stage(run: Run, label: str, logs_prompts: bool = True) -> Staged:
    pinned = f"staged/{label}.json"
    if staged := run.folder.read(pinned, Staged):
        return staged
    source = _source(run, label)
    staged = _staged(run, source, limits={})
    if logs_prompts:
        _log_prompts(staged)
    _add_modes(run, source, staged)
    return run.folder.write_once(pinned, staged)


def stage_whole(run: Run, label: str) -> Staged:
    """All of a source, whatever its limit. The run's own prompts stay as they are."""
    source = _source(run, label)
    staged = _staged(run, source, limits={label: None})
    _add_modes(run, source, staged)
    return staged


def read_on(run: Run, label: str, prompts: int) -> None:
    """In mid-run, stage at least so many prompts of a source. Safe to repeat."""
    pinned = f"staged/{label}.json"
    before = run.folder.require(pinned, Staged)
    state = DatasetState(run.storage)
    state.note(run.settings, to_read=state.notes().to_read | {label: prompts})
    log.info("%s needs more prompts than have been read, so it is read further.", label)
    staged = _staged(run, _source(run, label), limits={label: prompts})
    if staged.revision != before.revision:
        raise FatalError(
            f"Source {label} has changed since this run began, so the run can't read further in it. Start a new run, "
            "which reads the source as it is now, and keeps what has been generated."
        )
    if new := staged.arguments.keys() - before.arguments.keys():
        raise FatalError(
            f"Source {label}: its later rows ask for a mode that this run has not begun with ({min(new)}). Start a new "
            "run, which reads that far from the start, and keeps what has been generated."
        )
    if not closed(run.folder):  # else `tracemill finish` may be publishing the rows that were read so far
        run.folder.write(pinned, staged)


def _source(run: Run, label: str) -> Source:
    return next(source for source in run.recipe.sources if source.label == label)


def _add_modes(run: Run, source: Source, staged: Staged) -> None:
    if staged.arguments:
        modes = RowModes(run.chat, run.recipe, source)
        run.add_modes(source.label, {arguments: modes.mode(arguments) for arguments in staged.arguments})


def _staged(run: Run, source: Source, limits: dict[str, int | None]) -> Staged:
    """`limits` go before the run's own."""
    label = source.label
    forgotten = read_forgotten(run.storage)
    if label in forgotten.sources:
        raise UsageError(f"The source {label} has been forgotten with `tracemill forget`. Take it out of the recipe.")
    located = locate(source, run.connections, run.hub_token, run.stop)
    excluded = [locate(each, run.connections, run.hub_token, run.stop, benchmark=True) for each in run.recipe.exclude]
    folder = f"work/staged/{label}/{_fingerprint(run, source, [located, *excluded], forgotten)}"
    notes = DatasetState(run.storage).notes()
    extent = extent_of(source, limits_to_read(run.recipe, run.settings.limits, notes) | limits, notes)
    # An import's prompts may lie beyond the part that was read before it.
    imports = sorted(filter(is_import, session_ids(run.storage))) if extent else []
    partial_name = f"part-{digest(extent, source.shuffle and source.seed, *imports)}"

    staged = _stored(run.storage, folder, partial_name) if extent else None
    staged = staged or _stored(run.storage, folder, _WHOLE)
    cached = staged is not None
    if staged is None:
        items = chain.from_iterable(map(benchmark_scripts, run.recipe.exclude, excluded))
        benchmarks = Benchmarks(items, run.recipe.exclude_ngram)
        staged = Stager(run, source, located, benchmarks=benchmarks, forgotten=forgotten, folder=folder).stage(extent)
        name = _WHOLE if staged.reading.whole and not staged.sampled else partial_name
        staged = documents.write_once(run.storage, f"{folder}/{name}.json", staged)
    _report(source, staged, cached)
    return staged


def _fingerprint(run: Run, source: Source, places: list[Located], forgotten: Forgotten) -> str:
    """A hash of all that decides what a source is staged as. `places`: its own, and those of the `exclude` sets."""
    recipe = run.recipe
    model = run.settings.model.of(source.label)
    sampling = recipe.sampling_of(source)
    unread = {*_CHOSEN_BY_PLAN, *_USED_LATER, "path", "connection"}  # a place counts through its revision
    parts: list[object] = [
        _REVISION,
        [each.model_dump(exclude=unread, exclude_defaults=True) for each in (source, *recipe.exclude)],
        [(place.revision, place.has_split) for place in places],
        [recipe.exclude_ngram, recipe.dedupe],
        [model.parts["tokenizer"], model.template, model.template_kwargs, model.family, model.markers, model.switch],
        model.must_think,
        sampling.max_total_tokens and (sampling.max_total_tokens, min(256, sampling.max_new_tokens)),
    ]
    if forgotten.conversations:
        parts.append(forgotten.name)
    return digest(*parts)


def _stored(storage: Storage, folder: str, name: str) -> Staged | None:
    staged = documents.read(storage, f"{folder}/{name}.json", Staged)
    if staged and not {*staged.parts, *staged.rejected_parts} <= storage.list(folder).keys():
        storage.delete([f"{folder}/{name}.json"])  # a damaged part has been deleted
        return None
    return staged


def _report(source: Source, staged: Staged, cached: bool) -> None:
    label = staged.source
    reading = staged.reading
    extent = ""
    if not reading.whole:
        extent = ", and more are read if the target needs them" if source.tokens else ", and the limit needs no more"
    unchanged = " (unchanged)" if cached else ""
    log.info("%s: %s, %s rejected%s%s", label, counted(staged.read, "row"), f"{staged.rejected:,}", extent, unchanged)
    for arguments, count in staged.arguments.items():
        log.info("%s: %s for the mode %s", label, counted(count, "row asks", "rows ask"), arguments)
    for words, count in reading.matches.items():
        log.info("%s: `exclude` removes %s for: %s", label, counted(count, "row"), words)
    for warning in reading.warnings:
        log.warning("%s: %s", label, warning)


def _log_prompts(staged: Staged) -> None:
    log.info("%s: columns %s", staged.source, staged.reading.account)
    for shape, example in staged.reading.examples.items():
        cut = "..." if len(example.text) > _LOGGED_CHARS else ""
        log.info("%s: a prompt of the shape %s: %s%r", staged.source, shape, cut, example.text[-_LOGGED_CHARS:])
