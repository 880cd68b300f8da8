"""The chart that compares a data set's drafters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from msgspec.structs import replace

from tracemill.dataset.evaluations import Estimate, Evaluation

_MOST_DRAFTERS = 6  # as many as there are colours
_MOST_TICKS = 8


@dataclass(frozen=True)
class DrafterChart:
    """Each source has a line, on which each drafter has a dot and its interval."""

    drafters: dict[str, Evaluation]  # the last evaluation of each, by a short name, the newest first
    lines: dict[str, list[Estimate | None]]  # in the order of the drafters
    ticks: list[float]  # the first and the last are the ends of the axis

    def place(self, length: float) -> float:
        """In percent of the axis."""
        return round(100 * min(1, max(0, (length - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]))), 1)

    @property
    def has_several_versions(self) -> bool:
        return len({evaluation.version for evaluation in self.drafters.values()}) > 1


def drafter_chart(evaluations: Sequence[Evaluation]) -> DrafterChart | None:
    last: dict[str, Evaluation] = {}
    for evaluation in reversed(evaluations):
        name = evaluation.drafter_id or evaluation.drafter
        newest = last.setdefault(name, evaluation)
        if newest.generate_with_it is None and evaluation.generate_with_it is not None:  # as a rival, it isn't timed
            verdict = f"Timed on {evaluation.created:%Y-%m-%d}: {evaluation.verdict}"
            last[name] = replace(newest, generate_with_it=evaluation.generate_with_it, verdict=verdict)
    shown = list(last.values())[:_MOST_DRAFTERS]
    if not shown:
        return None
    lines: dict[str, list[Estimate | None]] = {"All sources": [each.overall.length for each in shown]}
    sources = dict.fromkeys(source for each in shown for source in each.by_source)
    for source in sources if len(sources) > 1 else ():
        lines[source] = [each.by_source[source].length if source in each.by_source else None for each in shown]
    highest = max(length.value + (length.margin or 0) for line in lines.values() for length in line if length)
    step = next(step for step in (0.05, 0.1, 0.25, 0.5, 1, 2, math.ceil(highest)) if highest - 1 <= _MOST_TICKS * step)
    ticks = [1 + number * step for number in range(max(1, math.ceil((highest - 1) / step)) + 1)]
    return DrafterChart(dict(zip(_names(shown), shown, strict=True)), lines, ticks)


def _names(evaluations: Sequence[Evaluation]) -> list[str]:
    """What is left of the drafters' paths without the folders that they all have, at the start and at the end."""
    paths = [list(PurePosixPath(each.drafter).parts) for each in evaluations]
    for end in (0, -1):
        while all(len(path) > 1 and path[end] == paths[0][end] for path in paths):
            paths = [path[1:] if end == 0 else path[:-1] for path in paths]
    names = [str(PurePosixPath(*path)) for path in paths]
    return [
        f"{name} ({each.drafter_id})" if names.count(name) > 1 else name
        for name, each in zip(names, evaluations, strict=True)
    ]
