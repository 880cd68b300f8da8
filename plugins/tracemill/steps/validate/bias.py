"""Why a run that has ended early is no fair sample of the replies' lengths."""

from tracemill.dataset.runs.results import OutputCounts, Plan
from tracemill.wording import counted


def length_bias(plan: Plan, total: OutputCounts, begun: int) -> str | None:
    """`begun` counts the pending replies that have tokens."""
    were_begun = counted(begun, "reply was", "replies were")
    lacks_long = f"beside its {counted(total.rows, 'row')}, {were_begun} begun and not finished"
    # The order matters only to prompts whose turn never came.
    never_begun = total.pending - sum(plan.held_back.values()) - begun
    lacks_short = f"the run took its last prompts likely longest first, and did not get to {never_begun:,} of them"
    order_matters = 0 < never_begun < plan.long_first
    if begun and order_matters:
        return f"Its replies' lengths are no fair sample, and may be off either way: {lacks_long}, and {lacks_short}."
    if begun:
        return f"It leans towards short replies: {lacks_long}, and such replies tend to be long."
    if order_matters:
        return f"It leans towards long replies: {lacks_short}."
    return None
