"""From the server's counts to acceptance lengths.

An acceptance length is 1 + accepted drafts / steps. SGLang's own `spec_accept_length` is higher, since it counts the
token of the prefill too.
"""

from collections.abc import Callable, Iterable, Sequence

from tracemill.dataset.evaluations import Acceptance, Estimate, Position
from tracemill.steps.evaluate.intervals import paired_difference, ratio
from tracemill.steps.evaluate.replies import LEAST_CONTEXT, Reply, Stretch

Range = Callable[[Reply], tuple[int, int]]  # of a reply's ids

_NEARLY_ALL = 0.9  # of a stretch. A closing marker may have a few ids after the one at which the stretch ended.


def acceptance(replies: Iterable[Reply], within: Range = lambda reply: (0, len(reply.ids))) -> Acceptance | None:
    """None if the server has made no step there."""
    samples = [_tokens_and_steps(_inside(reply, *within(reply))) for reply in replies]
    if (length := ratio(samples)) is None:
        return None
    tokens, steps = map(sum, zip(*samples, strict=True))
    return Acceptance(length, replies=sum(1 for sample in samples if sample[1]), steps=steps, accepted=tokens - steps)


def by_source(replies: Sequence[Reply]) -> dict[str, Acceptance]:
    sources = dict.fromkeys(reply.source for reply in replies)
    return _measured({source: acceptance(reply for reply in replies if reply.source == source) for source in sources})


def by_part(replies: Sequence[Reply]) -> dict[str, Acceptance]:
    thought = acceptance(replies, lambda reply: (0, reply.thought_tokens))
    answer = acceptance(replies, lambda reply: (reply.thought_tokens, len(reply.ids)))
    return _measured({"thought": thought, "answer": answer})


def by_context(replies: Sequence[Reply]) -> dict[str, Acceptance]:
    def between(low: int, high: int) -> Acceptance | None:
        return acceptance(replies, lambda reply: (low - len(reply.prompt_ids), high - len(reply.prompt_ids)))

    longest = max(len(reply.prompt_ids) + len(reply.ids) for reply in replies)
    found, low, high = {}, 0, LEAST_CONTEXT
    while low < longest:
        found[f"{low:,} to {high - 1:,}"] = between(low, high)
        low, high = high, 2 * high
    return _measured(found)


def by_position(replies: Sequence[Reply], drafts: int) -> list[Position]:
    """`drafts`: how many in a row a step can accept, or 0 if the server doesn't tell."""

    def steps_with(least: int) -> list[int]:
        return [sum(sum(stretch.steps[least:]) for stretch in reply.stretches) for reply in replies]

    seen = max(len(stretch.steps) - 1 for reply in replies for stretch in reply.stretches)
    positions = []
    for position in range(1, max(drafts, seen) + 1):
        accepted = ratio(list(zip(steps_with(position), steps_with(0), strict=True)))
        assert accepted
        positions.append(
            Position(accepted, ratio(list(zip(steps_with(position), steps_with(position - 1), strict=True))))
        )
    return positions


def gain(replies: Sequence[Reply], over: Sequence[Reply]) -> Estimate:
    """How much longer one drafter's acceptance is than another's, whose replies answer the same prompts."""
    return paired_difference(*([_tokens_and_steps(reply.stretches) for reply in each] for each in (replies, over)))


def weak_sources(replies: Sequence[Reply]) -> list[str]:
    """Those whose whole interval lies below that of all the other sources together, the weakest first."""
    weak = {}
    for source, own in by_source(replies).items():
        others = acceptance(reply for reply in replies if reply.source != source)
        if others and own.length.high < others.length.low:
            weak[source] = own.length.value
    return sorted(weak, key=weak.__getitem__)


def _inside(reply: Reply, start: int, end: int) -> list[Stretch]:
    def is_inside(stretch: Stretch) -> bool:
        return min(end, stretch.end) - max(start, stretch.start) >= _NEARLY_ALL * (stretch.end - stretch.start)

    return list(filter(is_inside, reply.stretches))


def _tokens_and_steps(stretches: Sequence[Stretch]) -> tuple[int, int]:
    tokens = steps = 0
    for stretch in stretches:
        for accepted, count in enumerate(stretch.steps):
            tokens += (accepted + 1) * count
            steps += count
    return tokens, steps


def _measured(figures: dict[str, Acceptance | None]) -> dict[str, Acceptance]:
    return {name: figure for name, figure in figures.items() if figure}
