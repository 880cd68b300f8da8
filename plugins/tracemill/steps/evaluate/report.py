"""An evaluation in lines of text, for a terminal or a task's log."""

from collections.abc import Iterator, Sequence

from tracemill.dataset.evaluations import Acceptance, Evaluation
from tracemill.steps.evaluate.intervals import quotient
from tracemill.wording import table_lines

_ORIGINS = {"validation": "validation split", "unused": "unused rows"}


def report(evaluation: Evaluation) -> Iterator[str]:
    yield f"Drafter {evaluation.drafter}"
    yield f"Acceptance length: {evaluation.overall.length} tokens for each step of the model (95% interval)"
    if rival := evaluation.rival:
        outcome = "It beats" if evaluation.beats_rival else "It doesn't beat"
        if not rival.is_comparable:
            outcome = "It drafts in another way, so only the speeds can say whether it beats"
        yield f"{outcome} {rival.drafter}: the difference on the same prompts is {rival.gain}."
    sources = [
        [*_cells(name, each), _ORIGINS[evaluation.prompts[name].origin]] for name, each in evaluation.by_source.items()
    ]
    yield from _table(["source", "length", "replies", "steps", "from"], sources)
    parts = evaluation.by_part if "thought" in evaluation.by_part else {}
    for title, figures in (("part", parts), ("context", evaluation.by_context)):
        yield from _table([title, "length", "replies", "steps"], [_cells(*each) for each in figures.items()])
    positions = [
        [str(number), f"{each.accepted:.1%}", f"{each.if_reached:.1%}" if each.if_reached else ""]
        for number, each in enumerate(evaluation.by_position, 1)
    ]
    yield from _table(["draft", "accepted", "if those before it were"], positions)
    yield from _speeds(evaluation)
    yield ""
    yield evaluation.verdict
    yield from evaluation.notes
    yield from _weak_sources(evaluation)


def _speeds(evaluation: Evaluation) -> Iterator[str]:
    with_it, without = evaluation.speed_with, evaluation.speed_without
    rows = [
        [title, f"{speed.low_load:,.1f}", f"{speed.full_load:,.1f}", f"{speed.requests:,}"]
        for title, speed in (("with the drafter", with_it), ("without", without))
        if speed
    ]
    if with_it and without:
        gains = (quotient(with_it.low_load, without.low_load), quotient(with_it.full_load, without.full_load))
        rows.append(["times as many", *map(format, gains), ""])
    yield from _table(["tokens a second", "one request", "full load", "requests at once"], rows)


def _weak_sources(evaluation: Evaluation) -> Iterator[str]:
    if len(evaluation.by_source) > 1 and not evaluation.weak_sources:
        yield "No source is clearly weaker than the others."
    for source, lines in evaluation.weak_sources.items():
        yield ""
        weak = f"The drafter is weak on {source} ({evaluation.by_source[source].length})."
        if lines:
            yield f"{weak} To generate more of it, give that source in the recipe:"
            yield from (f"    {line}" for line in lines)
        else:
            yield f"{weak} All its prompts are used, and its sampling is greedy, so add another source like it."


def _cells(name: str, figure: Acceptance) -> list[str]:
    return [name, f"{figure.length}", f"{figure.replies:,}", f"{figure.steps:,}"]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield ""
        yield from table_lines(header, rows, figures=True)
