"""What each step leaves in its run's folder, for the steps after it and for the page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from tracemill.dataset.runs.figures import duration, roughly
from tracemill.dataset.runs.targets import Target
from tracemill.recipe.sampling import Sampling
from tracemill.wording import counted


class Example(msgspec.Struct, frozen=True):
    """A first turn as the model sees it, shortened if it is long."""

    source_id: str
    text: str
    tokens: int | None  # None if it was shortened, or only the server can render it
    turns: int
    row: int | None = None  # the marks by which `forget` knows it
    gist: int | None = None


_USES = {
    "prompt": "in the prompt",
    "answer": "as the answer",
    "label": "as labels",
    "ignored": "ignored",
    "unused": "unused",
}


class SourceReading(msgspec.Struct, frozen=True):
    """How a source was read, for people to check."""

    whole: bool = True  # else its limit needed no more rows, and the counts are of those that were read
    columns: dict[str, str] = {}  # each column's use: prompt, answer, label, ignored or unused
    examples: dict[str, Example] = {}  # by shape
    matches: dict[str, int] = {}  # the words for which `exclude` removed the most rows
    warnings: list[str] = []

    @property
    def account(self) -> str:
        """The columns by their use, on one line."""
        named = {use: [name[:40] for name, own in self.columns.items() if own == use] for use in _USES}
        return "; ".join(f"{_USES[use]}: {', '.join(names)}" for use, names in named.items() if names)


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
    arguments: dict[str, int] = {}  # the prompts that have template arguments of their own, by those arguments
    sampled: bool = False  # its prompts are in a seeded order already
    reading: SourceReading = msgspec.field(default_factory=SourceReading)

    @property
    def prompts(self) -> int:
        return self.read - self.rejected - sum(self.filtered.values())


class InputCounts(msgspec.Struct):
    read: int = 0
    selected: int = 0
    duplicate: int = 0
    filtered: int = 0
    rejected: int = 0
    filtered_by: dict[str, int] = {}
    shortfall: str | None = None  # why the source has fewer tokens than its target
    still_taking: bool = False  # its target is open, so `selected` is only how far it has got

    @property
    def not_taken(self) -> int:
        """The prompts beyond its limit or its target. They are stored among the filtered ones."""
        return self.filtered_by.get("limit", 0) + self.filtered_by.get("tokens", 0)


class Chunk(msgspec.Struct, frozen=True):
    index: int
    label: str
    sources: dict[str, int]  # prompts with work left
    prompts: str
    journals: list[str]  # files that hold earlier records of these conversations

    @property
    def size(self) -> int:
        return sum(self.sources.values())

    def replies(self, samplings: Mapping[str, Sampling]) -> Counter[str]:
        """Its conversations by source, each sample counted."""
        return Counter({name: count * samplings[name].samples for name, count in self.sources.items()})


class Mendable(msgspec.Struct, frozen=True):
    """Earlier server sessions that have left something undone, which this run's servers can do."""

    outgrown: Sequence[str] = ()  # sessions whose context has cut replies
    unparsed: Sequence[str] = ()  # sessions that had no parser for their replies' tool calls


class Plan(msgspec.Struct, frozen=True):
    sources: dict[str, InputCounts]
    selection: list[str]  # Parquet files of the selected prompts
    chunks: list[Chunk]
    journals: list[str]  # every journal file that planning saw
    mendable: Mendable = Mendable()
    long_first: int = 0  # how many of the last prompts go in the order of their likely length
    held_back: dict[str, int] = {}  # prompts with work left, in the sources that this run is not to generate
    duplicates: list[str] = []  # Parquet files that list them
    # With targets, a full run plans again as its chunks finish. That changes its selection, and adds chunks.
    targets: dict[str, Target] = {}  # by source
    lanes: int = 0  # tasks that take one chunk after another
    finished_chunks: int | None = 0  # when it was made; None if it was settled for validation

    @property
    def tasks(self) -> list[str]:
        """The label of each generate task."""
        return [f"lane {lane + 1} of {self.lanes}" for lane in range(self.lanes)] or [c.label for c in self.chunks]

    @property
    def totals(self) -> dict[str, int]:
        names = ("read", "selected", "duplicate", "filtered", "rejected")
        return {name: sum(getattr(counts, name) for counts in self.sources.values()) for name in names}


class Scores(msgspec.Struct, frozen=True):
    count: int = 0
    total: float = 0
    squares: float = 0
    unscored: int = 0  # further replies, to which the grader gave no score

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            count=self.count + other.count,
            total=self.total + other.total,
            squares=self.squares + other.squares,
            unscored=self.unscored + other.unscored,
        )

    def __sub__(self, other: "Scores") -> "Scores":
        return self + Scores(count=-other.count, total=-other.total, squares=-other.squares, unscored=-other.unscored)

    @property
    def replies(self) -> int:
        return self.count + self.unscored

    @property
    def unscored_share(self) -> float:
        return self.unscored / max(1, self.replies)

    @property
    def mean(self) -> float:
        return self.total / max(1, self.count)

    @property
    def uncertainty(self) -> float:
        """The variance of the mean."""
        return max(0, self.squares / max(1, self.count) - self.mean**2) / max(1, self.count)

    def __str__(self) -> str:
        if not self.count:
            return ""
        return f"{self.mean:.1%}" if 0 <= self.mean <= 1 else f"{self.mean:,.2f}"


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
    # Of all rows again:
    low_score: int = 0  # rows that keep_replies has left out
    scores: Scores = Scores()  # of each sample's first sound reply, so before any resample or filter for its score
    shared_turns: int = 0  # that have their row in another conversation which begins alike
    shared_prompts: int = 0  # all of whose turns are shared so
    # The published rows of these origins. The others were generated.
    imported: int = 0
    retokenized: int = 0

    @property
    def rows(self) -> int:
        return self.published + self.quarantined + self.low_score

    @property
    def reasoning_share(self) -> float:
        return self.reasoning_tokens / max(1, self.output_tokens)

    @property
    def quarantine_share(self) -> float:
        return self.quarantined / max(1, self.rows)


class Lengths(msgspec.Struct):
    """Histograms. Bin n holds lengths of n bits: 0, 1, 2-3, 4-7 and so on."""

    reasoning: dict[int, int] = {}
    answer: dict[int, int] = {}

    def add(self, reasoning_tokens: int, output_tokens: int) -> None:
        for counts, length in ((self.reasoning, reasoning_tokens), (self.answer, output_tokens - reasoning_tokens)):
            counts[length.bit_length()] = counts.get(length.bit_length(), 0) + 1

    @staticmethod
    def label(number: int) -> str:
        """A bin's name, from the least length in it."""
        if number <= 1:
            return str(number)
        least = 2 ** (number - 1)
        return f"{least // 1024}k+" if least >= 1024 else f"{least}+"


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
    skipped: list[str] = []  # why some or all of the proof was not made

    def __str__(self) -> str:
        text: str = self.status
        if self.rows:
            text += f" ({counted(self.rows, 'row')}, {counted(self.tokens, 'token')}, worst distance {self.worst:.2g})"
        if self.sessions:
            text += f" in sessions {', '.join(self.sessions)}"
        if self.skipped and self.rows:
            text += "; skipped in part"
        if self.skipped:
            text += f": {'; '.join(self.skipped)}"
        return text


class Spending(msgspec.Struct, frozen=True):
    """Every token that the server sessions behind a version have generated, in any run. Each counts once."""

    published: int
    quarantined: dict[str, int]  # by the first reason
    unused: int  # another reply has taken its place, or its prompt is no longer selected
    discarded: int  # with their session
    unfinished: int  # stored, for the next run to go on from
    lost: int  # to interruptions. What a server had made and not yet sent is estimated.
    preflight: int
    replay: int  # only read again and scored, which costs far less than generating. So they are no part of the total.
    low_score: int = 0

    @property
    def parts(self) -> dict[str, int]:
        """The tokens by what became of them, in words for people."""
        named = {
            "published": self.published,
            **{f"quarantined as {reason}": tokens for reason, tokens in self.quarantined.items()},
            "left out for their score": self.low_score,
            "replaced or no longer selected": self.unused,
            "discarded": self.discarded,
            "unfinished and kept": self.unfinished,
            "lost to interruptions": self.lost,
            "preflight": self.preflight,
        }
        return {name: tokens for name, tokens in named.items() if tokens or name == "published"}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        names = {"published": "in rows that pass"}  # a trial publishes none of them
        parts = [f"{tokens:,} {names.get(name, name)}" for name, tokens in self.parts.items()]
        return f"{self.total:,} ({', '.join(parts)})"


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
    spending: Spending | None = None
    length_bias: str | None = None  # why a partial version is no fair sample
    functions: dict[str, str] = {}  # as in the manifest


class SourceProjection(msgspec.Struct, frozen=True):
    prompts: int
    tokens: int
    truncated: float
    likely_tokens: tuple[int, int] | None = None

    @property
    def tokens_in_words(self) -> str:
        return _span(*map(roughly, self.likely_tokens or (self.tokens, self.tokens)))


class Projection(msgspec.Struct, frozen=True):
    """The full run, as a trial suggests it will be."""

    prompts: int
    tokens: int
    truncated: float
    bytes: int
    hours: tuple[float, float] | None  # None if the trial's replies were stored already
    sources: dict[str, SourceProjection]
    likely_tokens: tuple[int, int] | None = None  # the range that holds the true figure 19 times in 20
    likeliest_hours: float | None = None  # only of a trial that has filled the servers
    gpu_hours: tuple[float, float] | None = None
    unit: str = "GPU-hour"

    def __str__(self) -> str:
        least, most = self.likely_tokens or (self.tokens, self.tokens)
        tokens = _span(roughly(least), roughly(most))
        time = "time not measured"
        if self.hours:
            fastest, slowest = self.hours
            time = _span(duration(fastest * 3600), duration(slowest * 3600))
        details = []
        if self.likeliest_hours:
            details.append(time)
            time = f"about {duration(self.likeliest_hours * 3600)}"
        if self.gpu_hours:
            details.append(f"{_span(*map(roughly, self.gpu_hours))} {self.unit}s")
        if details:
            time += f" ({', or '.join(details)})"
        return (
            f"{counted(self.prompts, 'prompt')}, about {tokens} generated tokens, {time}, "
            f"{roughly(self.bytes / 1e6)} MB of storage, {self.truncated:.1%} truncated."
        )


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


class Outcome(msgspec.Struct, frozen=True):
    kind: Literal["published", "unchanged", "trial"]
    version: str
    folder: str  # the version's, below the data set
    moved_latest: bool
    note: str = ""  # what this run found that an unchanged version doesn't show
