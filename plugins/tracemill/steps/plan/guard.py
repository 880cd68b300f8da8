"""Say when a run would pay for finished work again, and keep an unattended one from doing so."""

import json
import logging
from collections import Counter

from tracemill.errors import FatalError
from tracemill.model.digest import digest
from tracemill.steps.run import Run

log = logging.getLogger(__name__)

_ARGUMENTS = "model.template_kwargs"
_MENDED = "the prompts of conversations that an earlier release showed to the model wrongly"
_PARTS = {
    "weights": "the model's weights",
    "config": "the model's config",
    "tokenizer": "the tokenizer",
    "template": "the chat template",
    "flags": "launch flags that change the output",
}


def basis(run: Run, retired: set[str]) -> dict[str, str]:
    """A digest of each thing that decides whether a stored reply still counts, by its name in a message."""
    model = run.settings.model
    things = {
        **{name: model.parts[part] for part, name in _PARTS.items()},
        _ARGUMENTS: model.template_kwargs,
        **{f"sampling.{name}": value for name, value in model.sampling.items()},
        "sampling.seed": run.recipe.sampling.seed,
        "the epoch, which a `refresh: all` run began": run.settings.epoch,
        "the discarded sessions": sorted(retired),
        **{f"source {staged.source}": staged.parts for staged in run.staged()},
    }
    return {name: digest(value)[:12] for name, value in things.items()}


def guard(run: Run, now: dict[str, str], begun: Counter[str], fresh: Counter[str], mended: bool) -> None:
    """`begun` and `fresh` count each source's selected prompts with and without a stored reply that counts."""
    if run.recipe.refresh != "new":
        return
    dataset = run.dataset()
    finished = Counter(dataset.finished)
    changed = [name for name, value in dataset.basis.items() if now.get(name, value) != value]
    causes = [name for name in changed if not name.startswith("source ")] + [_MENDED] * (
        mended and _ARGUMENTS not in changed
    )
    # Redone: finished work that no longer counts, with new work in its place.
    redone = min(finished.total() - begun.total(), fresh.total()) if causes else ((finished - begun) & fresh).total()
    # A source is staged again whenever the model's settings change, so it is named only if nothing else is.
    what = (
        ", ".join(_explained(run, name, dataset.basis) for name in causes or changed) or "stored generations are gone"
    )
    news = f"{redone:,} of {finished.total():,} finished prompts again. What changed: {what}."
    if run.settings.scheduled and redone > run.recipe.max_redo * finished.total():
        raise FatalError(
            f"This scheduled run would generate {news} If you mean that, start a run by hand, or raise max_redo."
        )
    if redone > 0 and causes:
        log.warning("This run generates %s", news)


def _explained(run: Run, name: str, before: dict[str, str]) -> str:
    """The recipe may not show the switch that tracemill sets."""
    model = run.settings.model
    added = {key: value for key, value in model.template_kwargs.items() if key not in run.recipe.model.template_kwargs}
    without = {key: value for key, value in model.template_kwargs.items() if key not in added}
    if name != _ARGUMENTS or not added or before[name] != digest(without)[:12]:
        return name
    undo = "; model.reasoning: false keeps replies that were made without it" if model.markers else ""
    return f"{name} (tracemill turns thinking {'on' if model.markers else 'off'} with {json.dumps(added)}{undo})"
