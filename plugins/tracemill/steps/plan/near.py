"""Near duplicates. MinHash proposes pairs, and a pair counts only if no difference could make it another problem."""

import re
from array import array
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from tracemill.dataset.records import Script
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.storage import Storage
from tracemill.dataset.storage.tables import prompts_of
from tracemill.model.digest import digest
from tracemill.model.words import words_of

_BANDS, _BAND = 12, 3  # a pair that shares 60% of its word pairs meets in some band 19 times in 20
_LEAST_AGREEMENT = 0.4
_TEMPLATED, _CROWDED = 8, 50  # prompts that meet in one band
_MOST_ADDED = 0.1  # of the words
_MOST_COMPARED = 2000  # words, since comparing is quadratic
_BATCH = 2000
_MANNERS = re.compile(r" (?:please|kindly|thanks|thank you)(?= )")
_DECISIVE = re.compile(
    r"\S*(?:[^\w\s'-]|\d)\S*|-\S*|\S+n't|no|not|non\S*|never|without|except|least|most|half|twice|double|"
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|"
    r"nine)ty|hundred|thousand|million|billion|[不没非无零一二三四五六七八九十百千万]"
)
_is_decisive = lru_cache(1 << 16)(_DECISIVE.fullmatch)


def near_identities(storage: Storage, sources: Sequence[Staged]) -> dict[str, NDArray[np.uint64]]:
    """For each source's staged prompts, a number that near duplicates share."""
    sizes = dict.fromkeys((staged.source for staged in sources), 0)
    parts = [part for staged in sources for part in staged.parts]

    def counted() -> Iterator[Script]:
        for prompt in prompts_of(storage, parts):
            sizes[prompt.source] += 1
            yield prompt.script

    identity, fixed, signatures = _sketch(counted())
    distinct = np.sort(np.unique(identity, return_index=True)[1])
    pairs, templated = _candidates(distinct, fixed, signatures)
    del signatures
    wanted = np.zeros(len(identity), bool)
    wanted[pairs] = True
    scripts = (prompt.script for prompt in prompts_of(storage, parts if len(pairs) else []))
    texts = {row: _text(script) for row, script in enumerate(scripts) if wanted[row]}
    leaders: dict[int, int] = {}
    for start in range(0, len(pairs), _BATCH):
        for later, earlier in pairs[start : start + _BATCH].tolist():
            leader = leaders.get(earlier, earlier)  # so that small steps can't add up to a large one
            if later not in leaders and alike(texts[leader], texts[later], templated[leader] or templated[later]):
                leaders[later] = leader
    joined = {int(identity[later]): int(identity[leader]) for later, leader in leaders.items()}
    identity = np.array([joined.get(each, each) for each in identity.tolist()], np.uint64)
    return dict(zip(sizes, np.split(identity, np.cumsum(list(sizes.values()))[:-1]), strict=True))


def _text(script: Script) -> str:
    said = "".join(f" {words_of(message.content)} <{message.role}>" for message in script.said)
    calls = [message.tool_calls for message in script.opening if message.tool_calls]
    return " ".join(_MANNERS.sub("", said).split()) + (
        f" <{digest(calls, script.tools)}>" if calls or script.tools else ""
    )


def _sketch(scripts: Iterator[Script]) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.uint32]]:
    """A hash of each one's words, a hash of those that must not differ, and its MinHash signature."""
    identity, fixed, signatures = array("Q"), array("Q"), array("I")
    while texts := list(map(_text, islice(scripts, _BATCH))):
        identity.extend(int(digest(text)[:16], 16) for text in texts)
        split = [text.split() for text in texts]
        fixed.extend(int(digest(list(filter(_is_decisive, words)))[:16], 16) for words in split)
        shingles = [list(map(" ".join, pairwise(["", *words]))) for words in split]
        for signature in RMinHash.digests_from_token_sets(shingles, _BANDS * _BAND, 0):
            signatures.extend(signature)
    return np.asarray(identity), np.asarray(fixed), np.asarray(signatures).reshape(-1, _BANDS * _BAND)


def _candidates(
    rows: NDArray[np.intp], fixed: NDArray[np.uint64], signatures: NDArray[np.uint32]
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Pairs of a later and an earlier row, in order; and which rows share most of their words with many others."""
    found, templated, count = [np.empty(0, np.intp)], np.zeros(len(fixed), bool), len(fixed)
    for band in range(_BANDS):
        keys = fixed[rows]
        for column in range(band * _BAND, (band + 1) * _BAND):
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + signatures[rows, column]
        order = np.argsort(keys, kind="stable")
        _, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        members, first, size = rows[order], np.repeat(starts, sizes), np.repeat(sizes, sizes)
        templated[members[size > _TEMPLATED]] = True
        later = np.flatnonzero((np.arange(len(rows)) > first) & (size <= _CROWDED))
        for earlier in (first[later], later - 1):
            agreement = (signatures[members[later]] == signatures[members[earlier]]).mean(axis=1)
            found.append((members[later] * count + members[earlier])[agreement >= _LEAST_AGREEMENT])
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), count)), templated


def alike(first: str, second: str, templated: bool) -> bool:
    """Whether they differ only by slips of the keys, and by a few added words. Their numbers are known to be equal.

    In a `templated` prompt the few words of its own are the whole problem, so none may be added.
    """
    ours, theirs = first.split(), second.split()
    allowed = 0 if templated else int(_MOST_ADDED * min(len(ours), len(theirs)))
    if len(ours) == len(theirs):
        return all(a == b or _is_a_slip(a, b) for a, b in zip(ours, theirs, strict=True))
    shorter, longer = sorted((ours, theirs), key=len)
    if len(longer) - len(shorter) > allowed or len(longer) > _MOST_COMPARED:
        return False
    return all(
        kind in ("equal", "insert") or (i2 - i1 == j2 - j1 and all(map(_is_a_slip, shorter[i1:i2], longer[j1:j2])))
        for kind, i1, i2, j1, j2 in SequenceMatcher(None, shorter, longer, autojunk=False).get_opcodes()
    )


def _is_a_slip(first: str, second: str) -> bool:
    """Two letters swapped, or one left out, inside a word. Another letter makes another word: nitrate, nitrite."""
    shorter, longer = sorted((first, second), key=len)
    if len(longer) < 5 or shorter[0] != longer[0]:
        return False
    if len(shorter) < len(longer):
        return any(longer[:at] + longer[at + 1 :] == shorter for at in range(1, len(longer) - 1))
    swaps = (longer[:at] + longer[at + 1] + longer[at] + longer[at + 2 :] for at in range(1, len(longer) - 1))
    return shorter in swaps
