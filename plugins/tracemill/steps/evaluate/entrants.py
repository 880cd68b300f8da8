"""The drafters of an evaluation, and which versions they may have been trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemill.dataset.evaluations import all_evaluations
from tracemill.dataset.versions.reader import Version, all_versions, latest_version, successor
from tracemill.errors import UsageError, suggestion
from tracemill.steps.run import Run
from tracemill.storage import Storage


@dataclass(frozen=True)
class Entrant:
    run: Run  # that would launch it
    path: str
    id: str | None
    trained_on: str | None


def entrant_of(storage: Storage, run: Run, path: str, trained_on: str | None) -> Entrant:
    """An earlier evaluation of the same files may tell what they were trained on."""
    if (spec := run.settings.model.drafter) is None:
        return Entrant(run, path, None, trained_on)
    told = [each.trained_on for each in all_evaluations(storage) if each.drafter_id == spec.id and each.trained_on]
    return Entrant(run, spec.path, spec.id, trained_on or next(reversed(told), None))


def versions_for(
    storage: Storage, named: str | None, entrants: Sequence[Entrant]
) -> tuple[Version | None, list[Version]]:
    """The version whose validation split is used, and those whose training splits the drafters may have seen."""
    versions = all_versions(storage)
    by_name = {version.name: version for version in versions}

    def kept(name: str | None) -> Version | None:
        return by_name.get(successor(storage, name) or name) if name else None

    if named and not kept(named):
        raise UsageError(f"{storage.uri} has no version {named!r}. {suggestion(named, by_name, fallback='')}".strip())
    known = list(filter(None, (kept(each.trained_on) for each in entrants)))
    version = kept(named) or latest_version(storage) or next(reversed(versions), None)
    return version, known if len(known) == len(entrants) else versions
