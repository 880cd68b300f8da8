"""Figures in the words that people would use."""

from tracemill.wording import counted


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    if seconds < 3 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def roughly(value: float) -> str:
    """To two digits, since an estimate has no more."""
    if 0 < value < 0.01:
        return "under 0.01"
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def how_far(done: int, total: int, tokens: int, tokens_per_second: float) -> str:
    """`tokens` include those of the replies in flight. Between two pieces from a slow server there may be no rate."""
    text = f"{done:,} of {total:,} done, {counted(tokens, 'token')}"
    if tokens_per_second:
        text += f", {roughly(tokens_per_second)} tokens/s"
    return text


def change(difference: float, decimals: int = 0, unit: str = "") -> str:
    return f"{difference:+,.{decimals}f} {unit}".rstrip() if round(difference, decimals) else "none"
