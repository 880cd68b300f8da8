"""The launch settings that a run has tried, and what each gave."""

from typing import Any

import msgspec

from tracemill.dataset.runs.usage import Limit
from tracemill.wording import counted

TUNING = "tuning.json"


class Setting(msgspec.Struct, frozen=True):
    """How a try differs from the recipe. Nothing else of a recipe is ever tuned."""

    args: dict[str, int | float] = {}
    replicas: int | None = None
    without_drafter: bool = False
    any_concurrency: bool = False

    def __str__(self) -> str:
        parts = [f"{name} {value}" for name, value in self.args.items()]
        if self.replicas:
            parts.insert(0, f"replicas {self.replicas}")
        if self.without_drafter:
            parts.append("no drafter")
        if self.any_concurrency:
            parts.append("concurrency auto")
        return ", ".join(parts) or "as in the recipe"


class Slice(msgspec.Struct, frozen=True):
    """A short stretch of steady work."""

    rate: float  # tokens per GPU-hour
    context: float  # in which its tokens were made, on average


class Gain(msgspec.Struct, frozen=True):
    """Of one try over another, at the same context."""

    over: int  # the other's number
    factor: float
    noise: float  # the factor, either way, that chance could explain

    @property
    def is_real(self) -> bool:
        return self.factor > self.noise

    @property
    def is_loss(self) -> bool:
        return self.factor < 1 / self.noise

    def __str__(self) -> str:
        size = f"{self.factor - 1:+.0%}" if self.is_real or self.is_loss else "none"
        return f"{size} over try {self.over} (noise {self.noise - 1:.0%})"


class Try(msgspec.Struct, frozen=True):
    number: int
    setting: Setting
    move: str = ""  # the kind of change that led to it
    base: int = 0  # the number of the try that the change was made to
    failure: str | None = None  # why it has no figures
    start_seconds: float = 0  # without Slurm's queue and downloads
    idle_seconds: float = 0  # for which its servers ran, if they never got a prompt
    # What its servers have told:
    flags: dict[str, Any] = {}
    servers: int = 0
    gpus: int = 0
    slots: int = 0  # of one server
    room: int | None = None  # the most tokens of a prompt with its reply
    limit: Limit = Limit.UNTOLD
    retractions: int = 0
    # What it has made:
    slices: list[Slice] = []
    measured: Slice | None = None  # the mean of its last slices
    was_level: bool = False  # its contexts had stopped growing
    gain: Gain | None = None  # over the best before it
    rate: float = 0  # the first try's measured rate, times the gains and losses that lead from that try to this one


class Tuning(msgspec.Struct, frozen=True):
    tries: list[Try] = []
    unit: str = "GPU-hour"
    seconds: float = 0  # of its time that are spent
    trying: Setting | None = None
    ended: str | None = None  # why
    lines: str = ""  # of a recipe, for the best setting. Empty if that is the recipe's own.

    @property
    def ranked(self) -> list[Try]:
        """The tries that have figures, the best first. Among equals, the earlier is the better."""
        return sorted((each for each in self.tries if not each.failure), key=lambda each: -each.rate)

    @property
    def idle_hours(self) -> float:
        """The GPU-hours that no chunk has counted. Every try takes as many GPUs as the first."""
        return sum(each.idle_seconds * self.tries[0].gpus for each in self.tries) / 3600

    @property
    def header(self) -> list[str]:
        return ["try", "setting", f"tokens per {self.unit}", "gain", "measured", "at context", "limit"]

    @property
    def rows(self) -> list[list[str | int]]:
        rows: list[list[str | int]] = []
        for each in self.ranked:
            assert each.measured
            limit = each.limit.in_words + (f", {counted(each.retractions, 'retraction')}" if each.retractions else "")
            rate, measured, context = (round(each.rate), round(each.measured.rate), round(each.measured.context))
            rows.append([each.number, str(each.setting), rate, str(each.gain or ""), measured, context, limit])
        return rows

    @property
    def notes(self) -> list[str]:
        notes = [f"Try {t.number} ({t.setting}) is passed over: {t.failure}" for t in self.tries if t.failure]
        if self.trying:
            notes.append(f"Try {len(self.tries) + 1} ({self.trying}) is under way.")
        if not self.ended:
            return notes
        notes.append(f"Tuning has ended: {self.ended}.")
        if self.ranked and not self.ranked[0].was_level:
            notes.append("Contexts were still growing, and another setting may be better once they have levelled off.")
        if len(self.ranked) > 1 and not self.lines:
            notes.append("No setting has beaten the recipe's own by more than the noise.")
        return notes
