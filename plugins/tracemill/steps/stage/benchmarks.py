"""The prompts of the `exclude` sets, and whether a prompt holds one of them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tracemill.dataset.records import Script
from tracemill.model.words import normalized

Words = tuple[str, ...]

# Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SHORTEST_CONTAINED = 6  # words; a shorter benchmark item matches only a whole turn
_MANY_SHARE = 0.02  # items
_MANY_LEAST = 3  # items
_MANY_MOST = 20  # items
_MOST_SHARED = 0.25  # of a run's words


class Benchmarks:
    """The items of the `exclude` sets, as runs of `length` words.

    Words that many items share, such as a common instruction, are no evidence, since any prompt may have them.
    """

    def __init__(self, scripts: Iterable[Script], length: int) -> None:
        self._length = length
        self._anchor = min(length, _SHORTEST_CONTAINED)  # a run is looked up by this many first words
        self._whole: set[Words] = set()  # items that are too short to be looked for within a turn
        self._runs: set[int] = set()  # hashes
        self._lengths: dict[int, set[int]] = {}  # of the runs, by their first few words
        items = {turns for script in scripts if (turns := tuple(_user_words(script)))}
        shared = self._shared_runs(items)
        for turns in items:
            masks = [self._mask(words, shared) for words in turns]
            for words, mask in zip(turns, masks, strict=True):
                if all(map(all, masks)):  # the item has no words of its own, so all of it must be there
                    self._add_run(words)
                elif not all(mask):
                    self._add_own_runs(words, mask)

    def match(self, script: Script) -> str | None:
        """The words that any turn shares with an item, since a worked example may stand in a system prompt."""
        if not self._runs and not self._whole:
            return None
        for message in script.said:
            words = _words(message.content)
            if message.role == "user" and words in self._whole:
                return " ".join(words)
            for start in range(len(words) - self._anchor + 1):
                for length in self._lengths.get(hash(words[start : start + self._anchor]), ()):
                    if hash(run := words[start : start + length]) in self._runs:
                        return " ".join(run)
        return None

    def _shared_runs(self, items: set[tuple[Words, ...]]) -> set[int]:
        """Hashes of the short runs that many items have, as in an instruction or a header."""
        counts = Counter[int]()
        at_edges: set[int] = set()
        for turns in items:
            runs = {run for words in turns for run in self._padded_runs(words)}
            counts.update(map(hash, runs))
            at_edges.update(hash(run) for run in runs if not (run[0] and run[-1]))
        many = max(2, min(len(items), _MANY_MOST, max(_MANY_LEAST, math.ceil(_MANY_SHARE * len(items)))))
        # Many questions begin or end with the same word or two by chance.
        many_at_an_edge = max(many, len(items) / 2)
        return {run for run, count in counts.items() if count >= (many_at_an_edge if run in at_edges else many)}

    def _padded_runs(self, words: Words) -> Iterator[Words]:
        padding = ("",) * (_SHORTEST_CONTAINED - 1)
        padded = (*padding, *words, *padding)
        return (padded[start : start + _SHORTEST_CONTAINED] for start in range(len(words) + len(padding)))

    def _mask(self, words: Words, shared: set[int]) -> list[bool]:
        """Which words are in a shared run."""
        mask = [False] * len(words)
        for end, run in enumerate(self._padded_runs(words), 1):
            if hash(run) in shared:
                for at in range(max(0, end - _SHORTEST_CONTAINED), min(end, len(words))):
                    mask[at] = True
        return mask

    def _add_own_runs(self, words: Words, mask: list[bool]) -> None:
        """Add the runs that are mostly a turn's own words. If there is none, add the turn itself."""
        start = mask.index(False)
        end = len(words) - mask[::-1].index(False)
        starts = range(start, end - self._length + 1)
        own = [at for at in starts if sum(mask[at : at + self._length]) <= _MOST_SHARED * self._length]
        for at in own:
            self._add_run(words[at : at + self._length])
        if not own:
            self._add_run(words[start:end])
            self._add_run(words)

    def _add_run(self, words: Words) -> None:
        if len(words) < self._anchor:
            self._whole.add(words)
        else:
            self._runs.add(hash(words))
            self._lengths.setdefault(hash(words[: self._anchor]), set()).add(len(words))


def _user_words(script: Script) -> Iterator[Words]:
    return (words for message in script.said if message.role == "user" and (words := _words(message.content)))


def _words(text: str) -> Words:
    return tuple(_WORD.findall(normalized(text)))
