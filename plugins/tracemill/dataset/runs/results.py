"""A run in storage: its frozen settings, and the documents through which its steps meet."""

import os
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from typing import Any, Literal, Self, TypedDict, TypeVar

import msgspec
import pydantic

from tracemill.dataset.storage import Missing, Storage, documents, open_storage
from tracemill.errors import FatalError
from tracemill.model.chat import Chat
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections

D = TypeVar("D", bound=msgspec.Struct)

DATASET = "work/dataset.json"


class Dataset(msgspec.Struct, frozen=True):
    """What lasts from run to run."""

    date: str  # told to templates that ask for today's, so that midnight changes no prompt
    epoch: int = 0
    complete_epoch: int = -1  # the last that has a complete version
    current_run: str | None = None
    # As of the last run that was planned: prompts by source, and what their replies were made from.
    selected: dict[str, int] = {}
    finished: dict[str, int] = {}
    basis: dict[str, str] = {}
    sampled: list[str] = []  # the sources whose `shuffle` draws rows by their position
    template_kwargs: list[dict[str, Any]] = []  # all that its runs have had


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    run: str
    started: datetime
    recipe: dict[str, Any]
    model: ModelSpec
    epoch: int
    scheduled: bool
    limits: dict[str, int | None]  # by source, with top-ups counted in
    trial: int | None  # rows of each source
    # A reply that was keyed with one of these counts too, if its prompt is what today's arguments give.
    earlier_kwargs: list[dict[str, Any]] = []
    release: str | None = None  # of the tracemill that began the run


class Example(msgspec.Struct, frozen=True):
    """A first turn as the model sees it, shortened if it is long."""

    source_id: str
    text: str
    tokens: int | None  # None if it was shortened, or only the server can render it
    turns: int


class SourceReading(msgspec.Struct, frozen=True):
    """How a source was read, for people to check."""

    whole: bool = True  # else its limit needed no more rows, and the counts are of those that were read
    columns: dict[str, str] = {}  # each one's use: prompt, answer, label, ignored or unused
    examples: dict[str, Example] = {}  # by shape
    matches: dict[str, int] = {}  # the words for which `exclude` removed the most rows
    warnings: list[str] = []

    @property
    def account(self) -> str:
        uses = ("prompt", "answer", "label", "ignored", "unused")
        named = {use: [name[:40] for name, own in self.columns.items() if own == use] for use in uses}
        return "; ".join(f"{use}: {', '.join(names)}" for use, names in named.items() if names)


class Staged(msgspec.Struct, frozen=True):
    """One source, normalised. Runs share it for as long as the source is unchanged."""

    source: str
    revision: str
    parts: list[str]  # Parquet files of prompts, in the source's order
    rejected_parts: list[str]
    shapes: dict[str, int]
    read: int
    rejected: int
    filtered: dict[str, int]
    with_tools: int = 0  # prompts
    sampled: bool = False  # its prompts are in a seeded order already
    reading: SourceReading = msgspec.field(default_factory=SourceReading)


class InputCounts(msgspec.Struct):
    read: int = 0
    selected: int = 0
    duplicate: int = 0
    filtered: int = 0
    rejected: int = 0
    filtered_by: dict[str, int] = {}


class Chunk(msgspec.Struct, frozen=True):
    index: int
    label: str
    sources: dict[str, int]  # prompts with work left
    prompts: str
    journals: list[str]  # files that hold earlier records of these conversations

    @property
    def size(self) -> int:
        return sum(self.sources.values())


class Plan(msgspec.Struct, frozen=True):
    sources: dict[str, InputCounts]
    selection: list[str]  # Parquet files of the selected prompts
    chunks: list[Chunk]
    journals: list[str]  # every journal file that planning saw

    @property
    def totals(self) -> dict[str, int]:
        names = ("read", "selected", "duplicate", "filtered", "rejected")
        return {name: sum(getattr(counts, name) for counts in self.sources.values()) for name in names}


class OutputCounts(msgspec.Struct):
    published: int = 0
    quarantined: int = 0
    pending: int = 0
    truncated: int = 0  # length stops, whether kept or not
    faulty: int = 0  # quarantined for anything but a length stop
    resampled: int = 0
    generated_tokens: int = 0  # in quarantined rows too
    faults: dict[str, int] = {}
    endings: dict[str, int] = {}
    # Of the published rows:
    output_tokens: int = 0
    reasoning_tokens: int = 0
    median_output_tokens: float = 0
    longest_row: int = 0

    @property
    def reasoning_share(self) -> float:
        return self.reasoning_tokens / max(1, self.output_tokens)

    @property
    def quarantine_share(self) -> float:
        return self.quarantined / max(1, self.published + self.quarantined)


class Lengths(msgspec.Struct):
    """Histograms. Bin n holds lengths of n bits: 0, 1, 2-3, 4-7 and so on."""

    reasoning: dict[int, int] = {}
    answer: dict[int, int] = {}

    def add(self, reasoning_tokens: int, output_tokens: int) -> None:
        for counts, length in ((self.reasoning, reasoning_tokens), (self.answer, output_tokens - reasoning_tokens)):
            counts[length.bit_length()] = counts.get(length.bit_length(), 0) + 1

    @staticmethod
    def label(number: int) -> str:
        least = (1 << number) >> 1
        return f"{least >> 10}k+" if least >= 1024 else f"{least}+" if least > 1 else str(least)


class Previous(msgspec.Struct, frozen=True):
    version: str
    total: OutputCounts


class ReplaySummary(msgspec.Struct, frozen=True):
    status: Literal["agrees", "mismatch", "not checked"]
    tolerance: float
    rows: int = 0
    tokens: int = 0
    worst: float | None = None
    sessions: list[str] = []  # those with a row over the tolerance

    def __str__(self) -> str:
        figures = f" ({self.rows:,} rows, {self.tokens:,} tokens, worst distance {self.worst:.2g})" if self.rows else ""
        return self.status + figures + (f" in sessions {', '.join(self.sessions)}" if self.sessions else "")


class Validation(msgspec.Struct, frozen=True):
    verdicts: str  # a Parquet file
    chosen: str  # a digest of the chosen records and their verdicts
    total: OutputCounts
    sources: dict[str, OutputCounts]
    replay: ReplaySummary
    sessions: list[str]
    journals: list[str]  # the files that hold these conversations' records
    lengths: Lengths
    previous: Previous | None  # the latest version when this run was validated
    failures: list[str]  # the gates that failed
    warnings: list[str]  # in a trial, they only warn


class SourceProjection(msgspec.Struct, frozen=True):
    prompts: int
    tokens: int
    truncated: float


class Projection(msgspec.Struct, frozen=True):
    """The full run, as a trial suggests it will be."""

    prompts: int
    tokens: int
    truncated: float
    bytes: int
    hours: tuple[float, float] | None  # None if the trial's replies were stored already
    sources: dict[str, SourceProjection]

    def __str__(self) -> str:
        time = f"{self.hours[0]:,.2f} to {self.hours[1]:,.2f} hours" if self.hours else "time not measured"
        return (
            f"{self.prompts:,} prompts, about {self.tokens:,} generated tokens, {time}, "
            f"{self.bytes / 1e6:,.1f} MB of storage, {self.truncated:.1%} truncated."
        )


class Outcome(msgspec.Struct, frozen=True):
    kind: Literal["published", "unchanged", "trial"]
    version: str
    folder: str  # the version's, below the data set
    moved_latest: bool
    note: str = ""  # what this run found that an unchanged version doesn't show


class RunRef(TypedDict):
    """All that XCom carries."""

    uri: str
    connection: str | None
    run: str


def hub_token(recipe: Recipe, connections: Connections) -> str | None:
    """None lets the Hub client use HF_TOKEN or its saved login."""
    return connections.login(recipe.hub_connection).secret if recipe.hub_connection else None


class Run:
    def __init__(self, storage: Storage, settings: Settings, connections: Connections) -> None:
        self.storage, self.settings, self.connections = storage, settings, connections
        self.id = settings.run
        self.recipe = Recipe.model_validate(settings.recipe)

    @classmethod
    def open(cls, ref: RunRef, connections: Connections) -> Self:
        storage = open_storage(ref["uri"], ref["connection"], connections)
        settings = read_settings(storage, ref["run"])
        if settings is None:
            raise FatalError(
                f"Run {ref['run']} is not in {ref['uri']} as seen from {os.uname().nodename}. If workers are on "
                "several hosts, output.uri must be S3 or a folder that they all mount."
            )
        return cls(storage, settings, connections)

    @property
    def ref(self) -> RunRef:
        return RunRef(uri=self.recipe.uri, connection=self.recipe.output.connection, run=self.id)

    @cached_property
    def hub_token(self) -> str | None:
        return hub_token(self.recipe, self.connections)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.settings.model, self.hub_token)

    def key(self, name: str) -> str:
        return run_key(self.id, name)

    def read(self, name: str, kind: type[D]) -> D | None:
        return documents.read(self.storage, self.key(name), kind)

    def require(self, name: str, kind: type[D]) -> D:
        if (document := self.read(name, kind)) is None:
            raise FatalError(f"{self.storage.uri}/{self.key(name)} is missing: an earlier step has not succeeded.")
        return document

    def write(self, name: str, document: msgspec.Struct) -> None:
        documents.write(self.storage, self.key(name), document)

    def dataset(self) -> Dataset:
        return documents.read(self.storage, DATASET, Dataset) or self._new_dataset()

    def note(self, **facts: Any) -> None:
        """Tell later runs something, unless this is a trial or one has begun already."""
        if self.settings.trial:
            return

        def noted(stored: Dataset | None) -> Dataset:
            dataset = stored or self._new_dataset()
            return msgspec.structs.replace(dataset, **facts) if dataset.current_run == self.id else dataset

        documents.update(self.storage, DATASET, Dataset, noted)

    def _new_dataset(self) -> Dataset:
        settings = self.settings
        return Dataset(settings.model.date or settings.started.date().isoformat(), settings.epoch, current_run=self.id)

    def version_folder(self, version: str) -> str:
        """A trial's rows stay with its run, out of readers' sight."""
        return self.key(f"trial-{version}") if self.settings.trial else f"versions/{version}"

    def plan(self) -> Plan:
        return self.require("plan.json", Plan)

    def staged(self) -> list[Staged]:
        return [self.require(f"staged/{source.label}.json", Staged) for source in self.recipe.sources]

    def prompts_with_tools(self) -> int:
        """Among the sources that are staged so far."""
        keys = (self.key(f"staged/{source.label}.json") for source in self.recipe.sources)
        return sum(staged.with_tools for staged in documents.read_all(self.storage, keys, Staged))


def run_key(run_id: str, name: str) -> str:
    return f"work/runs/{run_id}/{name}"


def read_settings(storage: Storage, run_id: str) -> Settings | None:
    """A worker that passed over a setting that it doesn't know would make other rows than the run means."""
    key = run_key(run_id, "settings.json")
    try:
        content = documents.content_of(storage.get(key), where := f"{storage.uri}/{key}")
    except Missing:
        return None
    try:
        settings = msgspec.convert(content, Settings)
        Recipe.model_validate(settings.recipe)
        return settings
    except pydantic.ValidationError as error:
        unknown = ", ".join(".".join(map(str, problem["loc"])) for problem in error.errors())
    except msgspec.ValidationError as error:
        unknown = str(error)
    if not (release := content.get("release")):
        raise documents.damaged(where, f"its settings can't be used ({unknown})")
    raise FatalError(
        f"Run {run_id} has settings that tracemill {version('tracemill')} on {os.uname().nodename} doesn't know "
        f"({unknown}). Install tracemill {release} there, which began the run."
    )


def current_run(storage: Storage, connections: Connections) -> Run | None:
    """The run that began last."""
    dataset = documents.read(storage, DATASET, Dataset)
    if dataset is None or dataset.current_run is None:
        return None
    settings = read_settings(storage, dataset.current_run)
    return Run(storage, settings, connections) if settings else None
