"""From what was measured of one drafter to the figures that are stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from tracemill.dataset.evaluations import Evaluation, Prompts, Speed
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.reader import Version
from tracemill.model.spec import has_penalties, is_greedy
from tracemill.steps.evaluate import acceptance
from tracemill.steps.evaluate.advice import lines_for_more
from tracemill.steps.evaluate.entrants import Entrant
from tracemill.steps.evaluate.replies import Reply
from tracemill.steps.run import Run


@dataclass(frozen=True)
class Measured:
    replies: list[Reply]
    flags: dict[str, Any]
    speed: Speed | str  # or why there is none


def summary(
    run: Run, staged: dict[str, Staged], version: Version | None, entrant: Entrant, measured: Measured
) -> Evaluation:
    replies, flags, speed = measured.replies, measured.flags, measured.speed
    overall = acceptance.acceptance(replies)
    assert overall
    sources = {source.label: source for source in run.recipe.sources}

    def more_of(label: str) -> list[str]:
        greedy = is_greedy(run.settings.model.of(label).sampling)
        limit = run.settings.limits[label]
        return lines_for_more(run.recipe, sources[label], staged[label], limit=limit, is_greedy=greedy)

    prompts = _counted(replies)
    return Evaluation(
        created=datetime.now(UTC),
        version=version.name if version else None,
        drafter=entrant.path,
        drafter_id=entrant.id,
        trained_on=entrant.trained_on,
        flags={name: value for name, value in flags.items() if value is not None},
        prompts=prompts,
        overall=overall,
        by_source=acceptance.by_source(replies),
        by_part=acceptance.by_part(replies),
        by_context=acceptance.by_context(replies),
        by_position=acceptance.by_position(replies, drafts=flags.get("speculative_num_steps") or 0),
        weak_sources={label: more_of(label) for label in acceptance.weak_sources(replies)},
        speed_with=speed if isinstance(speed, Speed) else None,
        verdict=f"The speed was not measured: {speed}." if isinstance(speed, str) else "",
        notes=_notes(run, prompts, flags),
    )


def _counted(replies: Sequence[Reply]) -> dict[str, Prompts]:
    sent = Counter((reply.source, reply.held_out.origin) for reply in replies)
    left_out = Counter(reply.source for reply in replies if not reply.stretches)
    return {source: Prompts(origin, count, left_out[source]) for (source, origin), count in sent.items()}


def _notes(run: Run, prompts: dict[str, Prompts], flags: dict[str, Any]) -> list[str]:
    notes = []
    if flags.get("device") == "cpu":
        notes.append("This server runs on a CPU, which shows acceptance but no speed-up.")
    if penalised := [source for source in prompts if has_penalties(run.settings.model.of(source).sampling)]:
        notes.append(
            f"Replies with penalties can't be asked for in stretches, so those of {', '.join(penalised)} count for a "
            "part or a range of contexts only where they lie within it."
        )
    if unmeasured := [source for source in run.recipe.samplings if source not in prompts]:
        notes.append(f"Not measured, since all their prompts are in a training split: {', '.join(unmeasured)}.")
    if counts := [f"{each.left_out:,} of {source}" for source, each in prompts.items() if each.left_out]:
        notes.append(f"Left out, since the reply looped or had no room: {', '.join(counts)}.")
    return notes
