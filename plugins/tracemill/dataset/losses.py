"""`max_loss`: a night must not replace the latest version with a much smaller one, in prompts or in rows."""

from collections import Counter

from tracemill.wording import counted


def describe_loss(before: Counter[str], now: Counter[str], max_loss: float, unit: str, version: str) -> str | None:
    """The end of a sentence on what is lost between two counts by source. None if the loss is within the limit."""
    if before.total() - now.total() > max_loss * before.total():
        shrunk = list(before - now)
    else:
        most = max(max_loss, 0.5)  # of one source, which may be small beside the others
        shrunk = [name for name in before if name in now and before[name] - now[name] > most * before[name]]
    if not shrunk:
        return None
    losses = ", ".join(
        f"source {name} goes from {before[name]:,} to {now[name]:,}" if name in now else f"source {name} is gone"
        for name in shrunk
    )
    has = counted(now.total(), unit.removesuffix("s"))
    return f"has {has} where version {version} has {before.total():,}: {losses}."


def refusal_of(loss: str) -> str:
    return f"This scheduled run {loss} If you mean that, start a run by hand, or raise max_loss."
