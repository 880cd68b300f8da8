"""Say when a run would pay for finished work again or lose much of the set, and keep an unattended one from it."""

import json
import logging
from collections import Counter

from tracemill.dataset.losses import describe_loss, refusal_of
from tracemill.dataset.migrations.state import WRONG_PROMPTS
from tracemill.dataset.runs.settings import Settings
from tracemill.dataset.state import ARGUMENTS, DatasetState
from tracemill.digest import digest
from tracemill.errors import FatalError
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe

log = logging.getLogger(__name__)


def guard_against_redoing(
    recipe: Recipe,
    settings: Settings,
    state: DatasetState,
    now: dict[str, str],
    begun: Counter[str],
    fresh: Counter[str],
    mended: bool,
) -> None:
    """`begun` and `fresh` count each source's selected prompts with and without a stored reply that counts.

    `now`: this run's `fingerprints`. `mended`: a stored reply doesn't count because its prompt was wrong.
    """
    if recipe.refresh != "new":
        return
    notes = state.notes()
    finished = Counter(notes.finished)
    changed = [name for name, value in notes.fingerprints.items() if now.get(name, value) != value]
    # A source is staged again whenever the model's settings change, so it is named only if nothing else is.
    causes = [name for name in changed if not name.startswith("source ")]
    if mended and ARGUMENTS not in changed:
        causes.append(WRONG_PROMPTS)
    # Redone work is finished work that no longer counts, with new work in its place.
    if causes:
        finished |= state.published_prompts()  # a run that was stopped early has noted little as finished
        redone = min(finished.total() - begun.total(), fresh.total())
    else:
        redone = ((finished - begun) & fresh).total()
    explained = [_explained(recipe, settings.model, name, notes.fingerprints) for name in causes or changed]
    what = ", ".join(explained) or "stored generations are gone"
    news = f"{redone:,} of {finished.total():,} finished prompts again. What changed: {what}."
    if settings.scheduled and redone > recipe.max_redo * finished.total():
        raise FatalError(
            f"This scheduled run would generate {news} If you mean that, start a run by hand, or raise max_redo."
        )
    if redone > 0 and causes:
        log.warning("This run generates %s", news)


def _explained(recipe: Recipe, model: ModelSpec, name: str, before: dict[str, str]) -> str:
    """The name of a change. If the change is a switch that tracemill sets and the recipe doesn't show, say so."""
    added = {key: value for key, value in model.template_kwargs.items() if key not in recipe.model.template_kwargs}
    without = {key: value for key, value in model.template_kwargs.items() if key not in added}
    if name != ARGUMENTS or not added or before[name] != digest(without)[:12]:
        return name
    undo = "; model.reasoning: false keeps replies that were made without it" if model.markers else ""
    return f"{name} (tracemill turns thinking {'on' if model.markers else 'off'} with {json.dumps(added)}{undo})"


def guard_against_loss(recipe: Recipe, scheduled: bool, state: DatasetState, selected: Counter[str]) -> None:
    """A source that was cut short or renamed overnight would otherwise become the latest version."""
    published = state.published_selection()
    if published is None:
        return
    before = state.selected_in(published)
    loss = describe_loss(before, selected, recipe.max_loss, "prompts", published.version)
    if loss is None:
        return
    if scheduled:
        is_source_gone = bool(before.keys() - selected.keys())
        hint = " If a source was only renamed, give it its old `name`." if is_source_gone else ""
        raise FatalError(refusal_of(loss) + hint)
    log.warning("This run %s", loss)


def guard_kept_sources(settings: Settings, state: DatasetState, selected: Counter[str], fresh: Counter[str]) -> None:
    """A run that generates only some sources promises that the others keep their rows."""
    published = state.published_selection() if settings.generate_only else None
    if published is None:
        return
    for source in published.sources:
        name = source.name
        finished = source.input.selected - source.output.pending
        still_finished = selected[name] - fresh[name]
        lost = min(finished - still_finished, fresh[name])
        if lost > 0 and not settings.generates(name):
            raise FatalError(
                f"Source {name} can't keep its rows: {lost:,} of its prompts have no reply under this run's settings. "
                "A refresh, other sampling, another model or an edited source does that. Generate it too, or undo "
                "the change."
            )
