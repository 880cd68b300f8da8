"""The order in which unfinished prompts are generated."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.recipe import Recipe
from tracemill.recipe.schema import Budget
from tracemill.steps.plan.work import Work
from tracemill.storage.scatter import groups
from tracemill.storage.tables import among

_LAST_STRETCH = 8192  # prompts; and never the first quarter of the work
_CHARACTERS_IN_A_TOKEN = 4


def may_sort_by_length(recipe: Recipe) -> bool:
    """Not with a budget, which may end the run anywhere: what the run has by then must be a fair sample.

    Nor if the gate lets most replies be truncated: sorting would put enough of them in a row to trip the breaker. Nor
    with a target in tokens, since then no plan knows which prompts are the last.
    """
    has_targets = any(source.tokens for source in recipe.sources)
    return recipe.budget == Budget() and recipe.validation.max_truncated <= 0.5 and not has_targets


def sorted_stretch(prompts: int) -> int:
    """How many of a run's last prompts, at most, go in the order of their likely length."""
    return min(_LAST_STRETCH, prompts * 3 // 4)


def in_order(work: Work, replies: pa.Table, long_first: bool, ranks: NDArray[np.intp]) -> NDArray[np.intp]:
    """Begun conversations come first, by their files, so that a chunk reads few. The rest follow by their first key.

    That is a hash, so sources are evenly mixed, any first part is a fair sample, and conversations that begin alike
    meet and share their first reply. Only the last stretch is by length, so that the run ends on short replies.
    Each source keeps its places there, so the mix holds wherever the run is ended. `ranks` are the selection's.
    """
    rank_of_files = np.argsort(sorted(range(len(work.journals)), key=work.journals.__getitem__))
    is_new = work.needs == 0
    keys = [work.first_key, _by_rank(work, ranks[work.place]), rank_of_files[work.needs], is_new]
    order = np.lexsort(keys)  # by the last of these first
    begun = np.count_nonzero(~is_new)
    start = max(len(order) - sorted_stretch(len(order)), int(begun))
    while 0 < start < len(order) and work.first_key[order[start]] == work.first_key[order[start - 1]]:
        start += 1
    if long_first and start < len(order):
        order[start:] = _by_length(work, order[start:], replies)
    return order


def _by_rank(work: Work, ranks: NDArray[np.intp]) -> NDArray[np.uint64]:
    """The first keys, dealt out again so that a source with `tokens` fills its places in its own order."""
    ranked = np.flatnonzero(ranks >= 0)
    if not len(ranked):
        return work.first_key
    dealt = work.first_key.copy()
    for _, own in groups(work.source[ranked]):
        entries = ranked[own]
        dealt[entries[np.argsort(ranks[entries])]] = np.sort(dealt[entries])
    _, first_entries, opening_of_entry = np.unique(work.first_key, return_index=True, return_inverse=True)
    earliest = dealt[first_entries]
    np.minimum.at(earliest, opening_of_entry, dealt)
    return earliest[opening_of_entry]


def _by_length(work: Work, entries: NDArray[np.intp], replies: pa.Table) -> NDArray[np.intp]:
    """The entries that share an opening, and so a first key, move together. The longest of them counts."""
    _, first_entries, opening_of_entry = np.unique(work.first_key[entries], return_index=True, return_inverse=True)
    longest = np.zeros(len(first_entries))
    np.maximum.at(longest, opening_of_entry, _expected_tokens(work, entries, replies))
    new_place = np.empty(len(first_entries), np.intp)
    for _, openings in groups(work.source[entries[first_entries]]):
        new_place[openings[_mostly_longest_first(longest[openings])]] = openings
    return entries[np.argsort(new_place[opening_of_entry], kind="stable")]


def _mostly_longest_first(expected: NDArray[np.float64]) -> NDArray[np.intp]:
    """After every three of the longer half comes one from just below the median.

    Unless the server is at fault, these end by themselves, which keeps the long ones from tripping the breaker.
    """
    ranked = np.argsort(-expected, kind="stable")
    half = len(expected) // 2
    longer, between, rest = np.split(ranked, [half, half + half // 3])
    return np.concatenate([np.insert(longer, np.arange(3, half + 1, 3), between[::-1]), rest])


def _expected_tokens(work: Work, entries: NDArray[np.intp], replies: pa.Table) -> NDArray[np.float64]:
    """From an earlier generation of the conversation, else from its source's answers, else from its turns."""
    conversations = work.conversation[entries]
    turns = work.turns[entries]
    has_tokens = replies["output_tokens"].to_numpy() > 0
    earlier = replies.filter(among(replies["conversation"].to_numpy(), conversations) & has_tokens)
    means = earlier.group_by("conversation").aggregate([("output_tokens", "mean")]).to_pydict()
    mean_of = dict(zip(means["conversation"], means["output_tokens_mean"], strict=True))

    # Tokens in a turn, or 0 where that is not known.
    by_replies = np.array([mean_of.get(conversation, 0.0) for conversation in conversations.tolist()])
    by_answers = work.answered[entries] / _CHARACTERS_IN_A_TOKEN / turns
    has_both = (by_replies > 0) & (by_answers > 0)
    if has_both.any():  # a model that reasons writes far more than most sources
        by_answers *= np.median(by_replies[has_both] / by_answers[has_both])
    in_a_turn = np.where(by_replies > 0, by_replies, by_answers)
    is_known = in_a_turn > 0
    usual = np.median(in_a_turn[is_known]) if is_known.any() else 1
    return np.asarray(np.where(is_known, in_a_turn, usual) * turns, np.float64)
