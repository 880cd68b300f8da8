"""Whether a reply is stuck in a loop."""

import numpy as np

from tracemill.model.messages import Ids

_LOOP_TOKENS, _LOOP_REPEATS = 512, 5

_TAIL_LOOP_TOKENS = 96


def loops(ids: Ids, stopped: bool) -> bool:
    """An exact cycle that takes up a third of the reply, or that a truncated reply was stuck in."""
    if not stopped and _longest_cycle(ids[::-1], [0], 32) >= _TAIL_LOOP_TOKENS:
        return True
    # Any cycle of the least length covers one of these anchors and the 128 ids after it.
    return _longest_cycle(ids, list(range(0, len(ids), 256)), 128) >= max(_LOOP_TOKENS, len(ids) // 3)


def _longest_cycle(ids: Ids, anchors: list[int], width: int) -> int:
    data, longest, covered = ids.tobytes(), 0, 0
    for anchor in anchors:
        if anchor < covered or anchor + width > len(ids):
            continue
        window, found = data[anchor * 4 : (anchor + width) * 4], anchor * 4
        while (found := data.find(window, found + 1)) % 4 and found >= 0:
            pass  # the match must begin on an id
        if found < 0:
            continue
        period = found // 4 - anchor
        breaks = np.flatnonzero(ids[:-period] != ids[period:])
        after = int(np.searchsorted(breaks, anchor))
        start = int(breaks[after - 1]) + 1 if after else 0
        end = int(breaks[after]) + period if after < len(breaks) else len(ids)
        if end - start >= _LOOP_REPEATS * period:
            longest, covered = max(longest, end - start), end - period
    return longest
