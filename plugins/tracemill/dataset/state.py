"""What lasts from run to run, and the only code that reads or writes it.

The epoch, the top-ups and the draft vocabulary follow from the published versions, so a run that fails changes none of
them. The rest is in `work/dataset.json`. If that is deleted, the newest version restores it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from tracemill.dataset.migrations.state import is_from_a_partial_version, unlisted_template_kwargs, unpinned_defaults
from tracemill.dataset.runs.folder import RUNS, RunFolder
from tracemill.dataset.runs.settings import Settings, read_settings
from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import Version, latest_version, read_version
from tracemill.digest import digest
from tracemill.errors import FatalError
from tracemill.model.families import Keyed, Signature
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe, Source
from tracemill.storage import Missing, Storage, documents
from tracemill.trainers.vocabulary import DraftVocabulary

DATASET = "work/dataset.json"
ARGUMENTS = "model.template_kwargs"
_PARTS = {
    "weights": "the model's weights",
    "config": "the model's config",
    "tokenizer": "the tokenizer",
    "template": "the chat template",
    "flags": "launch flags that change the output",
}


class Notes(msgspec.Struct, frozen=True):
    """What runs tell their successors."""

    date: str  # told to templates that ask for today's, so that midnight changes no prompt
    template_kwargs: list[dict[str, Any]] = []  # all that its runs have had
    last_trial: str | None = None
    defaults: dict[str, Keyed] = {}  # that each of its models began with
    always_pinned: bool = False  # every run of this data set has added to `defaults`
    # The rest is from the last full run, which began at `as_of`.
    current_run: str | None = None
    as_of: datetime | None = None
    epoch: int = 0  # counts only while nothing is published
    limits: dict[str, int] = {}  # of its sources that are topped up, until it is planned
    # Once it is planned: prompts by source, and what their replies were made from.
    selected: dict[str, int] = {}
    finished: dict[str, int] = {}
    fingerprints: dict[str, str] = msgspec.field(default_factory=dict, name="basis")
    sampled: list[str] = []  # the sources whose `shuffle` draws rows by their position
    to_read: dict[str, int] = {}  # prompts, of the sources with `tokens` that have needed more than were read at first


def fingerprints(model: ModelSpec, seed: int, epoch: int, more: Mapping[str, object]) -> dict[str, str]:
    """A digest of each thing that decides whether a stored reply still counts, by its name in a message."""
    things = {
        **{name: model.parts[part] for part, name in _PARTS.items()},
        ARGUMENTS: model.template_kwargs,
        **{f"sampling.{name}": value for name, value in model.sampling.items()},
        "sampling.seed": seed,
        "the epoch, which a `refresh: all` run began": epoch,
    }
    return {name: digest(value)[:12] for name, value in {**things, **more}.items()}


class DatasetState:
    """Caches the versions that it has read, so make a new DatasetState for each step."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._read: dict[str, Version | None] = {}

    def notes(self) -> Notes:
        return documents.read(self._storage, DATASET, Notes) or self._restored()

    def note(self, settings: Settings, **facts: Any) -> None:
        """Tell later runs something, unless this is a trial or a later run has begun."""

        def noted(notes: Notes) -> Notes:
            late = notes.as_of is not None and notes.as_of > settings.started
            return notes if late else msgspec.structs.replace(notes, **facts)

        if not settings.trial:
            self._update(noted)

    def date(self) -> str:
        """The date that templates are told. The first run that asks fixes it."""
        return self._update(lambda notes: notes).date

    def begin(self, settings: Settings, recipe: Recipe, template_kwargs: list[dict[str, Any]]) -> None:
        changes: dict[str, Any] = {"last_trial": settings.run}
        if not settings.trial:
            limits = {source.label: settings.limits[source.label] for source in recipe.sources if source.top_up}
            changes = {
                "current_run": settings.run,
                "as_of": settings.started,
                "epoch": settings.epoch,
                "limits": limits,
            }

        def begun(notes: Notes) -> Notes:
            defaults = notes.defaults | settings.model.defaults
            return msgspec.structs.replace(notes, template_kwargs=template_kwargs, defaults=defaults, **changes)

        self._update(begun)

    def pin(self, dry: Notes) -> None:
        """Keep what a dry run's keys were made with, since an import stores replies under those keys."""
        pinned = {"date": dry.date, "template_kwargs": dry.template_kwargs, "defaults": dry.defaults}
        self._update(lambda notes: msgspec.structs.replace(notes, **pinned))

    def template_kwargs(self) -> list[dict[str, Any]]:
        """All the template arguments that stored replies may have been made with."""
        notes = self.notes()
        return notes.template_kwargs or unlisted_template_kwargs(self._storage, notes.current_run)

    def pinned_defaults(self, signature: Signature) -> Keyed | None:
        """The family defaults that this model began with here. None if the model is new to the data set."""
        notes = self.notes()
        if pinned := notes.defaults.get(signature.pin_name):
            return pinned
        has_pins = notes.always_pinned or bool(notes.defaults)
        return unpinned_defaults(self._storage, signature, [notes.current_run, notes.last_trial], has_pins)

    def epoch(self, refresh: bool) -> int:
        """The latest version's epoch. To `refresh` begins the next epoch, once this one has a complete version.

        So a refresh that was ended early commits no later run, unless its partial version has become the latest.
        """
        if latest := self._latest:
            since = (version.manifest for version in self._newest_first(oldest=latest.name))
            manifests = [each for each in since if each.version == latest.name or not each.partial]
        else:
            manifests = [version.manifest for version in self._newest_first()]
        if not manifests:
            return self.notes().epoch
        epoch = max(manifest.epoch for manifest in manifests)
        is_complete = any(manifest.epoch == epoch and not manifest.partial for manifest in manifests)
        return epoch + 1 if refresh and is_complete else epoch

    def limit(self, source: Source, scheduled: bool) -> int | None:
        """A night tops up what is published. A run by hand only completes the top-up of a night that failed."""
        if not source.top_up:
            return source.limit
        published = self._selected(source.label)
        if scheduled:
            return source.limit_after(published, scheduled)
        notes = self.notes()
        begun = notes.limits.get(source.label, notes.selected.get(source.label, 0))
        at_most_one_top_up = min(begun, published + source.top_up)
        return source.limit_after(max(published, at_most_one_top_up), scheduled)

    def published_selection(self) -> Manifest | None:
        """The version that a run's selection is held against. A later, partial one shows what a person has accepted."""
        newest = next(self._newest_first(), None)
        version = newest if newest and newest.manifest.partial else self._latest or newest
        return version.manifest if version else None

    def selected_in(self, manifest: Manifest) -> Counter[str]:
        """The prompts that a version stands for, by source."""
        labels = [source.name for source in manifest.sources]
        return Counter({label: self._selected(label, newest=manifest.version) for label in labels})

    def published_prompts(self) -> Counter[str]:
        """How many prompts the latest version has finished, by source."""
        sources = self._latest.manifest.sources if self._latest else []
        return Counter({source.name: source.input.selected - source.output.pending for source in sources})

    def expected_rows(self) -> Counter[str]:
        """The latest version's rows by source, less the share of prompts that a person has since given up."""
        accepted = self.published_selection()
        if self._latest is None or accepted is None:
            return Counter()
        kept = self.selected_in(accepted)
        expected = Counter[str]()
        for source in self._latest.manifest.sources:
            if had := source.input.selected:
                expected[source.name] = source.output.published * min(kept[source.name], had) // had
        return +expected  # without the sources that have no rows

    def draft_vocabulary(
        self, fresh: DraftVocabulary, *, tokenizer: str | None, revision: int, partial: bool
    ) -> DraftVocabulary:
        """The vocabulary of the complete versions with this tokenizer, size and revision: a drafter may depend on it.

        If there is none, it is `fresh`, which is then fixed too, unless it was counted on a `partial` version.
        """
        kind = _VocabularyKind(tokenizer, fresh.target_size, len(fresh.ids), revision)
        key = f"work/vocabularies/{digest(*kind)}.json"  # a copy that outlasts pruning
        damaged = None
        for version in self._newest_first():
            if version.manifest.partial or _vocabulary_kind(version.manifest) != kind:
                continue
            try:
                published = version.draft_vocabulary()
            except (Missing, FatalError):
                damaged = damaged or version
                continue
            documents.write(self._storage, key, published)
            return published
        copy = documents.read(self._storage, key, DraftVocabulary)
        if damaged and not copy:
            raise FatalError(
                f"The draft vocabulary of {damaged.uri} is damaged or gone, and so is its copy. Restore its "
                "draft_vocab.json; or, if no drafter depends on it, raise output.draft_vocab_revision."
            )
        manifests = (version.manifest for version in self._newest_first())
        if copy and (damaged or not is_from_a_partial_version(copy, manifests)):
            return copy
        if partial:
            return fresh
        if copy:
            self._storage.delete([key])
        return documents.write_once(self._storage, key, fresh)

    @cached_property
    def _latest(self) -> Version | None:
        return latest_version(self._storage)

    def _selected(self, label: str, newest: str | None = None) -> int:
        """A source's prompts in the last version that has it, up to the version `newest`.

        A run that ends while a target is open has given up no prompts, so the versions before that one count too.
        """
        versions = (version for version in self._newest_first() if newest is None or version.name <= newest)
        most = 0
        for counts in (each.input for version in versions for each in version.manifest.sources if each.name == label):
            most = max(most, counts.selected)
            if not counts.still_taking:
                break
        return most

    def _newest_first(self, oldest: str = "") -> Iterator[Version]:
        for name in sorted((name for name in self._storage.folders("versions") if name >= oldest), reverse=True):
            if name not in self._read:
                self._read[name] = read_version(self._storage, name)
            if version := self._read[name]:
                yield version

    def _update(self, change: Callable[[Notes], Notes]) -> Notes:
        return documents.update(self._storage, DATASET, Notes, lambda stored: change(stored or self._restored()))

    def _restored(self) -> Notes:
        if newest := next(self._newest_first(), None):
            return _notes_from_version(newest.manifest)
        # Replies may be stored though nothing is published, and their prompts may hold a date.
        for run in sorted(self._storage.folders(RUNS), reverse=True):
            if settings := read_settings(RunFolder(self._storage, run)):
                return _notes_from_run(settings)
        return Notes(date=_today(), always_pinned=True)


class _VocabularyKind(NamedTuple):
    """Versions that agree in these share a draft vocabulary."""

    tokenizer: str | None
    target_size: int
    size: int
    revision: int


def _vocabulary_kind(manifest: Manifest) -> _VocabularyKind:
    return _VocabularyKind(
        tokenizer=manifest.model["parts"]["tokenizer"],
        target_size=manifest.model["vocab_size"],
        size=manifest.draft_vocab.size,
        revision=manifest.recipe["output"]["draft_vocab_revision"],
    )


def _notes_from_run(settings: Settings) -> Notes:
    return Notes(
        date=settings.model.date or _today(),
        template_kwargs=[settings.model.template_kwargs],
        defaults=settings.model.defaults,
        current_run=None if settings.trial else settings.run,
        last_trial=settings.run if settings.trial else None,
        epoch=settings.epoch,
    )


def _notes_from_version(manifest: Manifest) -> Notes:
    fields = {name: value for name, value in manifest.model.items() if name in ModelSpec.__struct_fields__}
    model = msgspec.convert(fields, ModelSpec)
    return Notes(
        date=model.date or _today(),
        template_kwargs=[model.template_kwargs, *manifest.earlier_template_kwargs],
        defaults=model.defaults,
        current_run=manifest.run,
        epoch=manifest.epoch,
        selected={source.name: source.input.selected for source in manifest.sources},
        finished={source.name: source.input.selected - source.output.pending for source in manifest.sources},
        fingerprints=fingerprints(model, manifest.recipe["sampling"]["seed"], manifest.epoch, {}),
        sampled=[source.name for source in manifest.sources if source.sampled],
    )


def _today() -> str:
    return datetime.now(UTC).date().isoformat()
