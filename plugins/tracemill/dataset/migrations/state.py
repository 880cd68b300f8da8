"""What earlier releases did not note about a data set, worked out from its runs, sessions and versions."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.settings import read_settings
from tracemill.dataset.sessions import Session, all_sessions
from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import all_versions, latest_version
from tracemill.model.families import Keyed, Signature
from tracemill.model.spec import ModelSpec
from tracemill.storage import Storage
from tracemill.trainers.vocabulary import DraftVocabulary

# Why a run redoes finished prompts though its recipe is the same, as the guard against redoing says it.
WRONG_PROMPTS = "the prompts of conversations that an earlier release showed to the model wrongly"

# What a family's `keyed` was before data sets pinned it. Only the families that have changed since are here.
_EARLIER_DEFAULTS: dict[str, Keyed | None] = {"deepseek-v4.1": None}


def unlisted_template_kwargs(storage: Storage, last_run: str | None) -> list[dict[str, Any]]:
    """The template arguments of a data set that has no list of them."""
    return [model["template_kwargs"] for model in _recent_models(storage, [last_run])]


def unpinned_defaults(
    storage: Storage, signature: Signature, last_runs: Sequence[str | None], has_pins: bool
) -> Keyed | None:
    """The family defaults that this model has had in the data set without a pin. None if the model is new to it."""
    if models := _recent_models(storage, last_runs):
        unpinned = {(model["model_type"], model["template"]) for model in models if not model.get("defaults")}
        has_run = (signature.model_type, signature.template) in unpinned
    else:
        has_run = not has_pins  # nothing tells which models the data set has had, so this one may be among them
    if not has_run:
        return None
    keyed = next(filter(None, (_EARLIER_DEFAULTS.get(family.name, family.keyed) for family in signature.families())))
    return dataclasses.replace(keyed, sampling_when_off={})  # which no family had then


def unrecorded_sessions(storage: Storage, model: ModelSpec) -> list[Session]:
    """For a data set without a file of makers: the sessions that have passed preflight for this model, oldest first."""
    sessions = [session for session in all_sessions(storage) if not session.failure and not session.imported]
    if not sessions:
        return []
    published = {
        session.id
        for version in all_versions(storage)
        if version.manifest.model["identity"] == model.identity
        for session in version.manifest.servers
    }
    runs = set()
    for run in {session.run for session in sessions}:
        settings = read_settings(RunFolder(storage, run))
        if settings and settings.model.identity == model.identity:
            runs.add(run)
    return [session for session in sessions if session.id in published or session.run in runs]


def is_from_a_partial_version(vocabulary: DraftVocabulary, manifests: Iterable[Manifest]) -> bool:
    """Earlier releases let a partial version fix the draft vocabulary, though its rows are no fair sample."""
    return any(each.partial and (each.amends or each.version) == vocabulary.counted_on for each in manifests)


def _recent_models(storage: Storage, runs: Sequence[str | None]) -> list[dict[str, Any]]:
    """The model of the latest version, and then those of the runs, each as it is stored."""
    latest = latest_version(storage)
    models = [latest.manifest.model] if latest else []
    for run in filter(None, runs):
        if settings := read_settings(RunFolder(storage, run)):
            models.append(msgspec.to_builtins(settings.model))
    return models
