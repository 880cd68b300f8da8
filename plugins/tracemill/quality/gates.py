"""Whether a run may publish. Each failure says what to change."""

from collections.abc import Iterator

from tracemill.dataset.runs.results import OutputCounts, ReplaySummary, Scores
from tracemill.dataset.versions.manifest import Manifest
from tracemill.model.spec import ModelSpec
from tracemill.recipe.schema import Drift, Validate
from tracemill.wording import counted

_ENOUGH_TO_COMPARE = 100  # rows; fewer differ by chance
_ENOUGH_SCORES = 20
_DEVIATIONS = 3  # standard deviations, within which accuracy moves by chance


def failed_gates(
    gates: Validate,
    *,
    model: ModelSpec,
    closed_because: str | None,
    total: OutputCounts,
    sources: dict[str, OutputCounts],
    replay: ReplaySummary,
    previous: Manifest | None,
    scores: dict[str, dict[str, Scores]],
) -> list[str]:
    """`closed_because` says why the run ended early, if it did. `scores` is by source, and then by server session."""
    if total.pending and not closed_because:
        return [
            f"{counted(total.pending, 'selected prompt has', 'selected prompts have')} no finished generation. Clear "
            "the failed chunks, or start a new run; either generates only what is missing."
        ]
    if total.pending and not total.rows:
        return [
            f"No prompt was finished before the run ended: {closed_because}. "
            "Run again with the same settings, which goes on with the replies that were begun."
        ]
    failures = list(_shares(gates, total))
    if len(sources) > 1:
        for name, counts in sources.items():
            failures += _shares(gates, counts, f" of source {name}")
    failures += [
        f"{counted(count, 'row fails', 'rows fail')} the check {check}, whose policy is `fail`. Mend the cause, or set "
        f"validate.checks.{check} to quarantine."
        for check, count in total.faults.items()
        if gates.policy(check) == "fail"
    ]
    if replay.status == "mismatch" and gates.replay.on_mismatch == "fail":
        failures.append(
            f"Replay: stored ids score {replay.worst:.3f} off their generation, over the tolerance of "
            f"{replay.tolerance:.2g}. Discard the sessions {', '.join(replay.sessions)}, or, to publish "
            "with a note of this, set validate.replay.on_mismatch: warn."
        )
    if gates.drift and previous:
        # Where reasoning was not captured before and is now, its share and the others are meant to move.
        is_newly_captured = model.markers and not previous.model["markers"]
        if not is_newly_captured:
            failures += _drifts(gates.drift, previous, total, sources)
        failures += _falls(gates.drift.accuracy, previous, scores)
    if not total.published and total.low_score and not failures:
        count = total.scores.unscored
        unscored = f" {counted(count, 'reply has', 'replies have')} no score." if count else ""
        failures.append(f"keep_replies leaves out every sound row.{unscored} Check the grader and reference_column.")
    if not total.published and not failures:
        failures.append(f"Every row is quarantined ({_faults(total)}), so there is nothing to publish.")
    return failures


def _shares(gates: Validate, counts: OutputCounts, whose: str = "") -> Iterator[str]:
    rows = counts.rows

    def so_many_are(part: int) -> str:
        return f"{part:,} of {counted(rows, 'row')}{whose} ({part / rows:.0%}) {'is' if part == 1 else 'are'}"

    if rows and counts.faulty / rows > gates.max_quarantined:
        yield (
            f"{so_many_are(counts.faulty)} quarantined, over "
            f"validate.max_quarantined ({gates.max_quarantined}): {_faults(counts)}. Mend the cause, raise the "
            "gate, or set that check to `keep`."
        )
    if rows and counts.truncated / rows > gates.max_truncated:
        failure = (
            f"{so_many_are(counts.truncated)} truncated, over "
            f"validate.max_truncated ({gates.max_truncated}). Raise sampling.max_new_tokens, which continues "
            "only those replies, or raise the gate."
        )
        if loops := counts.faults.get("repetition"):
            failure += (
                f" But {counted(loops, 'row is a loop, which needs', 'rows are loops, which need')} other sampling."
            )
        yield failure


def _drifts(limits: Drift, previous: Manifest, total: OutputCounts, sources: dict[str, OutputCounts]) -> Iterator[str]:
    """Source by source, since adding a source rightly moves the whole."""
    earlier = {source.name: source.output for source in previous.sources}
    for name, old in earlier.items():
        if name in sources:
            yield from _drifts_of(f"source {name}", old, sources[name], limits, previous.version)
    if len(sources) > 1 and earlier.keys() == sources.keys():
        yield from _drifts_of("the data set", previous.statistics, total, limits, previous.version)


def _drifts_of(what: str, old: OutputCounts, new: OutputCounts, limits: Drift, version: str) -> Iterator[str]:
    def failure(key: str, before: str, now: str) -> str:
        return (
            f"The {key.replace('_', ' ')} of {what} went from {before} in version {version} to {now}. If you expect "
            f"that, raise validate.drift.{key}, or set validate.drift: false for one run."
        )

    if min(old.published, new.published) < _ENOUGH_TO_COMPARE:
        return
    if abs(new.reasoning_share - old.reasoning_share) > limits.reasoning_share:
        yield failure("reasoning_share", f"{old.reasoning_share:.0%}", f"{new.reasoning_share:.0%}")
    shorter, longer = sorted([old.median_output_tokens, new.median_output_tokens])
    if longer / shorter > limits.median_length:
        yield failure("median_length", f"{old.median_output_tokens:,.0f}", f"{new.median_output_tokens:,.0f}")
    if new.quarantine_share - old.quarantine_share > limits.quarantine_share:
        yield failure("quarantine_share", f"{old.quarantine_share:.0%}", f"{new.quarantine_share:.0%}")


def _falls(limit: float, previous: Manifest, scores: dict[str, dict[str, Scores]]) -> Iterator[str]:
    """The new replies alone are judged, since one night's would hardly move the whole.

    They are held against the older ones under today's grader, or if those are gone, against the version's figure.
    """
    known = {session.id for session in previous.servers}
    for source in previous.sources:
        if source.name not in scores:
            continue
        by_session = scores[source.name]
        sessions = sorted(by_session.keys() - known)
        new = sum((by_session[session] for session in sessions), Scores())
        old = sum(by_session.values(), Scores()) - new
        published = source.output.scores
        before = old if old.count >= _ENOUGH_SCORES else published
        advice = f"If the server was at fault, discard the sessions {', '.join(sessions)}."
        if _accuracy_fell(before, new, limit):
            yield (
                f"The accuracy of source {source.name} fell from {before} in version {previous.version} to {new} in "
                f"its {new.count:,} new replies. {advice} If the new prompts are harder, raise validate.drift.accuracy."
            )
        before = old if old.replies >= _ENOUGH_SCORES else published
        if _unscored_rose(before, new, limit):
            yield (
                f"The share of replies without a score in source {source.name} rose from {before.unscored_share:.1%} "
                f"in version {previous.version} to {new.unscored_share:.1%} in its {new.replies:,} new replies. "
                f"{advice} If the new prompts ask for no marked answer, mend them or raise validate.drift.accuracy."
            )


def _accuracy_fell(old: Scores, new: Scores, limit: float) -> bool:
    by_chance: float = _DEVIATIONS * (old.uncertainty + new.uncertainty) ** 0.5
    return min(old.count, new.count) >= _ENOUGH_SCORES and old.mean - new.mean > max(limit, by_chance)


def _unscored_rose(old: Scores, new: Scores, limit: float) -> bool:
    """The test for accuracy, with 1 for each reply that has a score, and 0 for each that has none."""

    def having_a_score(scores: Scores) -> Scores:
        return Scores(count=scores.replies, total=scores.count, squares=scores.count)

    return _accuracy_fell(having_a_score(old), having_a_score(new), limit)


def _faults(counts: OutputCounts) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.faults.items())
